//! Listing a file that cannot be imported.
