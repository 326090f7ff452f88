//! Reads a list's file, and replaces it atomically in its original encoding.

use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};

use super::lock::{Access, Lock};
use crate::files;
use harness_triage::error::{At, Result};
use harness_triage::known::List;
use harness_triage::text;

pub const EMPTY_LIST: &str = "{\n  \"tests\": {},\n  \"categories\": {}\n}\n";

pub struct StoredList {
    pub path: PathBuf,
    pub text: String,
    /// `None` if the file does not exist yet.
    bytes: Option<Vec<u8>>,
}

impl StoredList {
    /// Hold this lock from before reading the list until it is replaced, so that updates take
    /// turns.
    pub fn lock(path: &Path) -> Result<Option<Lock>> {
        Lock::on_file(path, Access::Exclusive).at(path)
    }

    pub fn empty(path: &Path) -> Self {
        Self { path: path.to_owned(), text: EMPTY_LIST.to_owned(), bytes: None }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = files::read_bytes(path)?;
        let stored =
            Self { path: path.to_owned(), text: files::decode(&bytes), bytes: Some(bytes) };
        if Some(stored.encode(&stored.text)) != stored.bytes {
            let at = stored.text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
            let (line, column) = text::Positions::new(&stored.text).of(at);
            let problem = format!(
                "line {line}, column {column} is not UTF-8 or UTF-16, and an edit would lose it"
            );
            return Err(problem).at(path);
        }
        Ok(stored)
    }

    pub fn exists(&self) -> bool {
        self.bytes.is_some()
    }

    fn encode(&self, text: &str) -> Vec<u8> {
        let original = self.bytes.as_deref().unwrap_or_default();
        let bom_length = Encoding::for_bom(original).map_or(0, |(_, length)| length);
        let (mut bytes, utf16) = (original[..bom_length].to_vec(), text.encode_utf16());
        match files::encoding_of(original) {
            encoding if encoding == UTF_16LE => bytes.extend(utf16.flat_map(u16::to_le_bytes)),
            encoding if encoding == UTF_16BE => bytes.extend(utf16.flat_map(u16::to_be_bytes)),
            _ => bytes.extend(text.as_bytes()),
        }
        bytes
    }

    /// Replaces the file atomically: a reader sees either the old list or the new one.
    pub fn replace(&self, text: &str, lock: Option<Lock>) -> Result<()> {
        let path = &self.path;
        // A symlink stays, and its target is replaced.
        let target =
            if self.exists() { path.canonicalize() } else { std::path::absolute(path) }.at(path)?;
        let mut builder = tempfile::Builder::new();
        builder.permissions(PermissionsExt::from_mode(0o666));
        let mut new = builder.tempfile_in(target.parent().unwrap_or(&target)).at(path)?;
        if let Ok(old) = target.metadata() {
            // Keep the owner when root updates the list. For other users this may fail, which is
            // harmless.
            let _ = std::os::unix::fs::fchown(new.as_file(), Some(old.uid()), Some(old.gid()));
            new.as_file().set_permissions(old.permissions()).at(path)?;
        }
        new.write_all(&self.encode(text)).and_then(|()| new.as_file().sync_all()).at(path)?;
        lock.iter().try_for_each(Lock::check).at(path)?;
        // An editor takes no lock, so check that the file is unchanged.
        if std::fs::read(&target).ok() != self.bytes {
            return Err("it changed during the update; run the update again").at(path);
        }
        new.persist(&target).map(drop).at(path)
    }
}

pub fn load(path: &Path) -> Result<List> {
    List::parse(&files::read(path)?, &path.display().to_string())
}
