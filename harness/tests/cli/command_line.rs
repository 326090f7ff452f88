//! Help, defaults, hints and progress.
