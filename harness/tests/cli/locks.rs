//! Writers at the same time, with and without file locks.
