//! The error of both crates. Code branches on its kind or its source, and never on its message.

use std::path::Path;
use std::sync::Arc;

pub type Result<T, E = Error> = std::result::Result<T, E>;
type Source = dyn std::error::Error + Send + Sync;

/// Something that stops a command or a suite.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    /// Includes the location and the cause, so callers need not print the source.
    message: String,
    source: Option<Arc<Source>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// A wrong option, config or list.
    Usage,
    /// A report, record or other input that cannot be understood.
    InvalidData,
    Io,
    Git,
    Setup,
    /// A test runner or another command failed, or its results cannot be trusted.
    Runner,
    Hardware,
    UnhealthyGpu,
    /// The tests may not have used the chosen collective library.
    Library,
    /// Parts of a run, or a run and the checkout, differ in what they tested.
    ContentMismatch,
    Cancelled,
}

impl Error {
    pub fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, source: None }
    }

    pub fn caused_by(self, source: impl Into<Box<Source>>) -> Self {
        Self { source: Some(source.into().into()), ..self }
    }

    /// The direct cause, if it is a `T`.
    pub fn source_as<T: std::error::Error + 'static>(&self) -> Option<&T> {
        self.source.as_deref()?.downcast_ref()
    }
}

/// `error!(Usage, "there is no stage {name}")`
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($format)+))
    };
}

/// Returns early with an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

pub trait At<T> {
    /// Puts `path` before the error's message, and keeps the error as the source.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<Box<Source>>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(Into::into).map_err(|source| {
            let kind = match source.downcast_ref::<Error>() {
                Some(own) => own.kind,
                None if source.is::<std::io::Error>() => ErrorKind::Io,
                None => ErrorKind::InvalidData,
            };
            Error::new(kind, format!("{}: {source}", path.display())).caused_by(source)
        })
    }
}
