//! The outcomes of earlier runs, in SQLite. It holds nothing that importing them again would not give.

mod import;
mod lineage;
mod query;
mod story;
mod turn;

use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, TransactionBehavior};

pub use import::{Imported, fingerprint};
pub use story::{Appearance, Stories, Story, tell};

use crate::error::{At, Result};

/// `HRNS`, which marks the file as ours.
const APPLICATION: i32 = 0x4852_4e53;
const VERSION: i32 = 1;
/// How long to wait for another harness that is writing.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct History {
    connection: Connection,
    path: PathBuf,
}

impl History {
    pub fn open(path: &Path) -> Result<Self> {
        path.metadata().at(path)?;
        Self::connect(path, OpenFlags::empty())
    }

    pub fn open_or_create(path: &Path) -> Result<Self> {
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder).at(folder)?;
        }
        Self::connect(path, OpenFlags::SQLITE_OPEN_CREATE)
    }

    fn connect(path: &Path, flags: OpenFlags) -> Result<Self> {
        // An absolute path cannot be taken for a URI or for `:memory:`.
        let file = std::path::absolute(path).at(path)?;
        let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let mut connection = Connection::open_with_flags(file, flags).at(path)?;
        match prepare(&mut connection).at(path)? {
            (APPLICATION, VERSION) => Ok(Self { connection, path: path.to_owned() }),
            (APPLICATION, version) => {
                Err(format!("this history is of version {version}; it needs a newer harness"))
                    .at(path)
            }
            _ => Err("this database is not a history of the harness").at(path),
        }
    }
}

/// Makes the tables in an empty file. Gives the file's application and version.
fn prepare(connection: &mut Connection) -> rusqlite::Result<(i32, i32)> {
    let is_empty = |connection: &Connection| {
        connection.query_row("SELECT count(*) = 0 FROM sqlite_schema", [], |row| row.get(0))
    };
    connection.busy_timeout(PATIENCE)?;
    if is_empty(connection)? {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Another harness may have been quicker.
        if is_empty(&transaction)? {
            transaction.execute_batch(include_str!("schema.sql"))?;
            transaction.pragma_update(None, "application_id", APPLICATION)?;
            transaction.pragma_update(None, "user_version", VERSION)?;
        }
        transaction.commit()?;
    }
    let read = |name| connection.pragma_query_value(None, name, |row| row.get(0));
    Ok((read("application_id")?, read("user_version")?))
}
