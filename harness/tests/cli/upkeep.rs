//! What the history adds to updates and verdicts.
