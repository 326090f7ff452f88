//! Reads users' files as text, and shows their paths.

use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use quick_xml::events::Event;

use harness_triage::error::{At, Result};

/// The size limit for a list or a config.
const LARGEST_FILE_MIB: u64 = 64;

/// A stream whose first 512 bytes can be inspected before it is read.
pub struct Peeked<R> {
    start: std::io::Cursor<Vec<u8>>,
    /// An error from peeking. `read` returns it after the bytes that preceded it.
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

/// The encoding that a byte order mark or an XML declaration names. The default is UTF-8.
pub fn encoding_of(start: &[u8]) -> &'static Encoding {
    let declared = || match quick_xml::Reader::from_reader(start).read_event() {
        Ok(Event::Decl(declaration)) => {
            let label = declaration.encoding()?.ok()?.to_lowercase();
            // encoding_rs takes ASCII for windows-1252, which would garble UTF-8 names in such a file.
            Encoding::for_label(label.as_bytes()).filter(|_| !label.ends_with("ascii"))
        }
        _ => None,
    };
    match Encoding::for_bom(start) {
        Some((encoding, _)) => encoding,
        // A declaration that is readable as ASCII is not UTF-16, whatever it says.
        None => declared().map_or(UTF_8, Encoding::output_encoding),
    }
}

/// Streams `bytes` as valid UTF-8, without a byte order mark.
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

/// Shows a path relative to the current directory, if it is inside that directory.
pub fn display_path(path: &Path) -> String {
    let current_dir = std::env::current_dir().unwrap_or_default();
    match path.strip_prefix(current_dir).unwrap_or(path).display().to_string() {
        shown if shown.is_empty() => ".".into(),
        shown => shown,
    }
}
