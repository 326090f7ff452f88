/// The result of a call into the library.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, for programs. The [`Error`]'s text is for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or setting is out of range. The communicator stays usable.
    InvalidArgument,
    /// Calls that cannot work together, such as ranks that disagree.
    InvalidUsage,
    /// The back end lacks this operation. The communicator stays usable.
    Unsupported,
    /// A call to the operating system failed.
    System,
    /// A call to the GPU driver or the kernel compiler failed.
    Gpu,
    /// Another rank failed, left or died.
    Remote,
    /// A live rank did not arrive in time.
    Timeout,
    /// This rank aborted the communicator.
    Aborted,
    /// A bug in this library.
    Internal,
}

/// A failed call.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// Makes an error, for layers built on this library.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }
}

/// Says what the library was doing when the operating system refused.
pub(crate) trait Doing<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Doing<T> for std::result::Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|error| Error::new(ErrorKind::System, format!("{what}: {}", error.into())))
    }
}
