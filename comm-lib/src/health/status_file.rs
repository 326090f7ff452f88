//! The file in `COMM_STATUS_DIR` that tells other programs what a rank waits for. docs/harness/reference/hangs.md
//! has its format.

use std::path::PathBuf;

use serde_json::json;

use super::status::Wait;
use crate::bootstrap::short_name;
use crate::env::invalid_setting;
use crate::{Config, Error, Result};

pub(crate) struct StatusFile {
    path: PathBuf,
    communicator: String,
    rank: usize,
    size: usize,
    owner: u32,
    written: String,
}

impl StatusFile {
    /// If `config` asks for one. It says at first that the rank is in init.
    pub fn create(
        config: &Config,
        name: [u8; 16],
        rank: usize,
        size: usize,
    ) -> Result<Option<Self>> {
        let Some(dir) = &config.status_folder else { return Ok(None) };
        let refused =
            |why: std::io::Error| invalid_setting("COMM_STATUS_DIR", &dir.to_string_lossy(), why);
        let communicator = short_name(name);
        let path = std::path::absolute(dir.join(format!("{communicator}-{rank}.json")))
            .map_err(refused)?;
        let mut file = Self {
            path,
            communicator,
            rank,
            size,
            owner: std::process::id(),
            written: String::new(),
        };
        std::fs::create_dir_all(dir)
            .and_then(|()| file.update(&[(Wait::INIT, Vec::new())], None))
            .map_err(refused)?;
        Ok(Some(file))
    }

    /// Each wait comes with the ranks that have not entered its call.
    pub fn update(
        &mut self,
        waits: &[(Wait, Vec<usize>)],
        error: Option<Error>,
    ) -> std::io::Result<()> {
        let describe = |(wait, missing): &(Wait, Vec<usize>)| {
            let (operation, call) = (wait.signature.name(), wait.signature.to_string());
            json!({"operation": operation, "number": wait.number, "call": call, "peer": wait.peer, "missing": missing})
        };
        let text = json!({
            "version": 1,
            "communicator": self.communicator,
            "rank": self.rank,
            "ranks": self.size,
            "pid": self.owner,
            "waiting": waits.iter().map(describe).collect::<Vec<_>>(),
            "error": error.map(|error| error.to_string()),
        })
        .to_string();
        if text != self.written {
            let draft = self.path.with_extension("new");
            std::fs::write(&draft, &text)?;
            std::fs::rename(&draft, &self.path)?;
            self.written = text;
        }
        Ok(())
    }
}

impl Drop for StatusFile {
    fn drop(&mut self) {
        if self.owner == std::process::id() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
