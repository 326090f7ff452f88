//! The outcomes of earlier runs, in SQLite. Importing the runs again rebuilds all of it.

pub mod coverage;
mod hidden;
mod import;
pub mod query;
mod scan;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, TransactionBehavior};
use rustix::process::{FlockType, fcntl_getlk};

pub use import::{Imported, fingerprint};
pub use scan::ResultRow;

use super::lock::{Access, Lock};
use harness_triage::error::{At, Result};

/// `HRNS`, which marks the file as ours.
const APPLICATION: i32 = 0x4852_4e53;
const VERSION: i32 = 1;
/// The tables that a file may lack, with their statements.
const OPTIONAL_TABLES: [(&str, &str); 2] =
    [("tries", include_str!("tries.sql")), ("gpu_memory", include_str!("gpu_memory.sql"))];
/// How long to wait for another program that holds SQLite's own lock.
const BUSY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct History {
    connection: Connection,
    pub path: PathBuf,
}

impl History {
    pub fn open(path: &Path) -> Result<Self> {
        path.metadata().at(path)?;
        Self::connect(path, OpenFlags::empty())
    }

    pub fn open_or_create(path: &Path) -> Result<Self> {
        if let Some(dir) = path.parent() {
            std::fs::create_dir_all(dir).at(dir)?;
        }
        Self::connect(path, OpenFlags::SQLITE_OPEN_CREATE)
    }

    fn connect(path: &Path, flags: OpenFlags) -> Result<Self> {
        // An absolute path cannot be taken for a URI or for `:memory:`.
        let file = std::path::absolute(path).at(path)?;
        let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let _lock = lock(path, Access::Exclusive)?;
        let mut connection = Connection::open_with_flags(&file, flags).at(path)?;
        if !can_lock(&connection, &file) {
            connection = Connection::open_with_flags_and_vfs(&file, flags, "unix-none").at(path)?;
        }
        match prepare(&mut connection).at(path)? {
            (APPLICATION, VERSION) => {
                // Reading must not change the file, which may be read-only.
                for (name, statement) in OPTIONAL_TABLES {
                    if !connection.table_exists(None, name).at(path)? {
                        connection.execute_batch(&statement.replace("main.", "temp.")).at(path)?;
                    }
                }
                Ok(Self { connection, path: path.to_owned() })
            }
            (APPLICATION, version) => {
                Err(format!("this history is of version {version}; it needs a newer harness"))
                    .at(path)
            }
            _ => Err("this database is not a history of the harness").at(path),
        }
    }

    /// Each query must hold this lock. Without working SQLite locks, a reader would roll back a
    /// writer's transaction.
    fn lock_to_read(&self) -> Result<Option<Lock>> {
        // Within a transaction, this connection has a lock already.
        match self.connection.is_autocommit() {
            true => lock(&self.path, Access::Shared("read")),
            false => Ok(None),
        }
    }
}

/// Takes the harness's own lock, since SQLite's locks may be missing or local to a node.
fn lock(path: &Path, access: Access) -> Result<Option<Lock>> {
    let lock = Lock::on_file(path, access).at(path)?;
    // Opening the file makes NFS drop cached pages that another node has changed.
    let _ = File::open(path);
    Ok(lock)
}

/// Whether SQLite's own locks work, which keep out other programs. On some file systems without
/// locks, SQLite reports the file as busy although no process holds it.
fn can_lock(connection: &Connection, path: &Path) -> bool {
    let reads = || connection.pragma_query_value(None, "schema_version", |_| Ok(()));
    let holder = || fcntl_getlk(File::open(path).ok()?, &FlockType::WriteLock.into()).ok()?;
    connection.busy_timeout(Duration::ZERO).and_then(|()| reads()).is_ok() || holder().is_some()
}

/// Creates the tables if the file is empty. Returns the file's application id and version.
fn prepare(connection: &mut Connection) -> rusqlite::Result<(i32, i32)> {
    let is_empty = |connection: &Connection| {
        connection.query_row("SELECT count(*) = 0 FROM sqlite_schema", [], |row| row.get(0))
    };
    connection.busy_timeout(BUSY_TIMEOUT)?;
    if is_empty(connection)? {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Another process may have created the tables meanwhile.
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
