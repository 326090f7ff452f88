//! Limits on the size and nesting of input.

use std::cell::Cell;
use std::io::{Error, ErrorKind, Read, Result};

const MIB: u64 = 1 << 20;
/// The limit for one file, and for everything that it unpacks to.
pub const FILE_BYTES: u64 = 2048 * MIB;
/// The limit for one tag or text node, which the parser holds in memory.
pub const EVENT_BYTES: u64 = 128 * MIB;
pub const ELEMENT_DEPTH: usize = 256;
pub const ARCHIVE_DEPTH: usize = 4;
pub const ARCHIVE_ENTRIES: usize = 200_000;
/// Well above the compression ratio of real reports, and below a zip bomb's 1,000.
const RATIO: u64 = 250;
const BYTES_AT_ANY_RATIO: u64 = 64 * MIB;

/// The error kind of an exceeded limit. It rejects the input, whereas damage leaves a usable part.
pub const EXCEEDED: ErrorKind = ErrorKind::FileTooLarge;

pub fn too_large(what: &str, limit: u64) -> Error {
    Error::new(EXCEEDED, format!("{what} is larger than the limit of {} MiB", limit / MIB))
}

/// Counts the bytes read from one file and the bytes unpacked from it.
#[derive(Default)]
pub struct Budget {
    stored: Cell<u64>,
    unpacked: Cell<u64>,
}

impl Budget {
    pub fn add_stored(&self, bytes: u64) -> Result<()> {
        self.stored.set(self.stored.get() + bytes);
        if self.stored.get() > FILE_BYTES { Err(too_large("it", FILE_BYTES)) } else { Ok(()) }
    }

    /// Fails if unpacking `bytes` more would exceed a limit.
    pub fn check_unpacked(&self, bytes: u64) -> Result<()> {
        let unpacked = self.unpacked.get().saturating_add(bytes);
        if unpacked > FILE_BYTES {
            Err(too_large("what it unpacks to", FILE_BYTES))
        } else if unpacked > BYTES_AT_ANY_RATIO + RATIO * self.stored.get() {
            Err(Error::new(
                EXCEEDED,
                format!("it unpacks to more than {RATIO} times its size; unpack it first"),
            ))
        } else {
            Ok(())
        }
    }

    pub fn stored<'a>(&'a self, input: impl Read + 'a) -> impl Read + 'a {
        Metered(input, |bytes| self.add_stored(bytes))
    }

    pub fn unpacked<'a>(&'a self, input: impl Read + 'a) -> impl Read + 'a {
        Metered(input, |bytes| {
            self.unpacked.set(self.unpacked.get() + bytes);
            self.check_unpacked(0)
        })
    }
}

struct Metered<R, F>(R, F);

impl<R: Read, F: Fn(u64) -> Result<()>> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let count = self.0.read(buffer)?;
        self.1(count as u64).map(|()| count)
    }
}
