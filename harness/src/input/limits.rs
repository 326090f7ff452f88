//! How much input is read before it is refused.

use std::cell::Cell;
use std::io::{Error, ErrorKind, Read, Result};

const MIB: u64 = 1 << 20;
/// Of one file, and of all that it unpacks to.
pub const BYTES: u64 = 2048 * MIB;
/// Of one tag or one stretch of text, which is held in memory whole.
pub const PIECE_BYTES: u64 = 128 * MIB;
pub const ELEMENT_DEPTH: usize = 256;
pub const ARCHIVE_DEPTH: usize = 4;
pub const ARCHIVE_ENTRIES: usize = 200_000;
/// Well above what reports shrink by, and below the 1,000 of a bomb.
const RATIO: u64 = 250;
const BYTES_AT_ANY_RATIO: u64 = 64 * MIB;

/// Tells a passed limit, which makes input unusable, from damage, which leaves a part to judge.
pub const PASSED: ErrorKind = ErrorKind::FileTooLarge;

pub fn too_large(what: &str, limit: u64) -> Error {
    Error::new(PASSED, format!("{what} is larger than the limit of {} MiB", limit / MIB))
}

/// The bytes read from one file, and those unpacked from it.
#[derive(Default)]
pub struct Budget {
    stored: Cell<u64>,
    unpacked: Cell<u64>,
}

impl Budget {
    pub fn add_stored(&self, bytes: u64) -> Result<()> {
        self.stored.set(self.stored.get() + bytes);
        if self.stored.get() > BYTES { Err(too_large("it", BYTES)) } else { Ok(()) }
    }

    /// Whether `bytes` more may be unpacked.
    pub fn allows(&self, bytes: u64) -> Result<()> {
        let unpacked = self.unpacked.get().saturating_add(bytes);
        if unpacked > BYTES {
            Err(too_large("what it unpacks to", BYTES))
        } else if unpacked > BYTES_AT_ANY_RATIO + RATIO * self.stored.get() {
            Err(Error::new(
                PASSED,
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
            self.allows(0)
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
