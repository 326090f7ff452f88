use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8; 8] = b"commlib1";
const NAME: std::ops::Range<usize> = 8..24;
const SECRET: std::ops::Range<usize> = 24..40;

/// The meeting point of one communicator. One rank makes it and hands it to the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; Self::BYTES]);

impl UniqueId {
    /// The size of an id, the same as NCCL's.
    pub const BYTES: usize = 128;

    /// Makes a random id.
    pub fn new() -> Result<Self> {
        let mut bytes = [0; Self::BYTES];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        getrandom::fill(&mut bytes[NAME.start..SECRET.end])
            .map_err(|error| Error::new(ErrorKind::System, format!("making an id: {error}")))?;
        Ok(Self(bytes))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.try_into() {
            Ok(id) if bytes.starts_with(MAGIC) => Ok(Self(id)),
            _ => Err(Error::argument(
                "the unique id was not made by this library, or was damaged on its way here",
            )),
        }
    }

    /// The id as bytes, to send to the other ranks. Whoever has them can join.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0
    }

    /// The public half: any user of the machine can list socket names.
    pub(crate) fn socket_name(&self) -> String {
        let name: u128 = bytemuck::pod_read_unaligned(&self.0[NAME]);
        format!("comm-lib/{name:032x}")
    }

    pub(crate) fn secret(&self) -> [u64; 2] {
        bytemuck::pod_read_unaligned(&self.0[SECRET])
    }
}

impl std::fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "UniqueId({})", self.socket_name())
    }
}
