//! `harness import`.
