//! No file or output has a secret.
