//! An entry excuses the errors that it names, and no others.
