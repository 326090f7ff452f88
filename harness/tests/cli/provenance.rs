//! Shards, resumes, packs and set-up results are tied to the content that they are of.
