//! What the harness keeps on disk: run records and their XML, the history, and the lists.

pub mod history;
pub mod junit;
pub mod list_file;
pub mod lists;
pub mod lock;
pub mod recent;
pub mod record;
