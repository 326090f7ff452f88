//! What `update` gives for a pull request, and `--tighten`.
