//! Entries that keep a test from starting.
