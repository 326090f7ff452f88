//! Reads users' files as text, and shows their paths.

use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use harness_triage::error::{At, Result};

/// Of a list or a config.
const LARGEST_FILE_MIB: u64 = 64;

/// A stream whose start can be looked at first.
pub struct Peeked<R> {
    start: std::io::Cursor<Vec<u8>>,
    /// It is raised in its place, after the bytes before it.
    error: Option<std::io::Error>,
    rest: R,
}

impl<R: Read> Peeked<R> {
    pub fn new(mut rest: R) -> Self {
        let mut start = Vec::new();
        let error = rest.by_ref().take(512).read_to_end(&mut start).err();
        Self { start: std::io::Cursor::new(start), error, rest }
    }

    pub fn start(&self) -> &[u8] {
        self.start.get_ref()
    }
}

impl<R: Read> Read for Peeked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        match self.start.read(buffer)? {
            0 => self.error.take().map_or_else(|| self.rest.read(buffer), Err),
            count => Ok(count),
        }
    }
}

/// Goes by a byte order mark, by the zeros of UTF-16, or by an XML declaration.
pub fn encoding_of(start: &[u8]) -> &'static Encoding {
    let declared = || {
        let declaration = start.strip_prefix(b"<?xml")?.split(|byte| *byte == b'>').next()?;
        let (_, rest) = std::str::from_utf8(declaration).ok()?.split_once("encoding")?;
        let label = rest.split(['"', '\'']).nth(1)?;
        // A declaration that reads as ASCII is not in UTF-16, and ASCII is UTF-8 too.
        Encoding::for_label(label.as_bytes()).filter(|encoding| {
            encoding.is_ascii_compatible() && !label.to_lowercase().ends_with("ascii")
        })
    };
    match (Encoding::for_bom(start), start) {
        (Some((encoding, _)), _) => encoding,
        (None, [1..=127, 0, ..]) => UTF_16LE,
        (None, [0, 1..=127, ..]) => UTF_16BE,
        _ => declared().unwrap_or(UTF_8),
    }
}

/// The text as valid UTF-8, without a byte order mark.
pub fn decoded(bytes: impl Read) -> impl Read {
    let bytes = Peeked::new(bytes);
    DecodeReaderBytesBuilder::new()
        .encoding(Some(encoding_of(bytes.start())))
        .bom_override(true)
        .build_with_buffer(bytes, vec![0; 1 << 16])
        .expect("a buffer of more than four bytes")
}

pub fn decode(bytes: &[u8]) -> String {
    encoding_of(bytes).decode(bytes).0.into_owned()
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let (file, mut bytes) = (std::fs::File::open(path).at(path)?, Vec::new());
    match file.take((LARGEST_FILE_MIB << 20) + 1).read_to_end(&mut bytes).at(path)? as u64 {
        size if size <= LARGEST_FILE_MIB << 20 => Ok(bytes),
        _ => Err(format!("it is larger than the limit of {LARGEST_FILE_MIB} MiB")).at(path),
    }
}

pub fn read(path: &Path) -> Result<String> {
    read_bytes(path).map(|bytes| decode(&bytes))
}

/// A path, relative to the current folder where that is possible.
pub fn display_path(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    match path.strip_prefix(here).unwrap_or(path).display().to_string() {
        shown if shown.is_empty() => ".".into(),
        shown => shown,
    }
}
