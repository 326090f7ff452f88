use std::sync::Arc;

/// The result of a call into the library.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, for programs. The [`Error`]'s text is for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or setting is out of range. A communicator that has been made stays usable.
    InvalidArgument,
    /// Calls that cannot work together, such as ranks that disagree.
    InvalidUsage,
    /// The back end lacks this operation. The communicator stays usable.
    Unsupported,
    /// A call to the operating system failed.
    System,
    /// A call to the GPU driver or the kernel compiler failed.
    Gpu,
    /// Another rank died, left or became unreachable.
    Remote,
    /// A live rank did not arrive in time.
    Timeout,
    /// This rank aborted the communicator.
    Aborted,
    /// A bug in this library.
    Internal,
}

/// A failed call. A failure that ends a communicator has the same kind and rank on all its ranks,
/// unless ranks on different nodes fail at the same moment.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    rank: Option<usize>,
    is_from_peer: bool,
    driver_code: Option<i32>,
    source: Option<Arc<std::io::Error>>,
}

impl Error {
    /// Makes an error, for layers built on this library.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details {
            kind,
            message,
            rank: None,
            is_from_peer: false,
            driver_code: None,
            source: None,
        }))
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank where a communicator's failure began: the lost one, or the one that found the cause.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The `CUresult` or `hipError_t`, if a call to this rank's GPU driver failed.
    pub fn driver_code(&self) -> Option<i32> {
        self.0.driver_code
    }

    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }

    pub(crate) fn lost(rank: usize, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Remote, message).with_rank(Some(rank))
    }

    pub(crate) fn driver(code: i32, message: String) -> Self {
        let mut error = Self::new(ErrorKind::Gpu, message);
        error.0.driver_code = Some(code);
        error
    }

    pub(crate) fn with_rank(mut self, rank: Option<usize>) -> Self {
        self.0.rank = rank;
        self
    }

    pub(crate) fn with_message(mut self, message: impl FnOnce(&str) -> String) -> Self {
        self.0.message = message(&self.0.message);
        self
    }

    /// What other ranks report for this error of `rank`. To them, a rank that aborts has left.
    pub(crate) fn for_peers(&self, rank: usize) -> Self {
        let kind = if self.kind() == ErrorKind::Aborted { ErrorKind::Remote } else { self.kind() };
        Self::new(kind, format!("rank {rank} failed: {self}")).with_rank(self.rank().or(Some(rank)))
    }

    /// Whether this only repeats the failure of another rank.
    pub(crate) fn is_from_peer(&self) -> bool {
        self.0.is_from_peer || self.kind() == ErrorKind::Remote
    }

    /// The form in which an error travels between ranks: its kind, its rank plus 1, and its text.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let rank = self.rank().map_or(0, |rank| rank as u32 + 1).to_le_bytes();
        [&[self.kind() as u8], &rank[..], self.0.message.as_bytes()].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        use ErrorKind::*;
        let kinds = [InvalidArgument, InvalidUsage, Unsupported, System, Gpu, Remote, Timeout];
        let (&[code, ref rank @ ..], text) = bytes.split_first_chunk::<5>()?;
        let kind = kinds.into_iter().find(|kind| *kind as u8 == code).unwrap_or(Internal);
        let mut error = Self::new(kind, String::from_utf8_lossy(text));
        error.0.rank = (u32::from_le_bytes(*rank) as usize).checked_sub(1);
        error.0.is_from_peer = true;
        Some(error)
    }
}

/// Says what the library was doing when a system call failed, and keeps that error as the source.
pub(crate) trait Context<T> {
    fn context(self, what: &str) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, what: &str) -> Result<T> {
        self.map_err(Into::into).map_err(|source| {
            let mut error = Error::new(ErrorKind::System, format!("{what}: {source}"));
            error.0.source = Some(source.into());
            error
        })
    }
}
