//! Suites of plain programs.
