//! `harness status`.
