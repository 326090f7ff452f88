//! The processes of one worker: one, or a launcher's ranks.

use serde::Deserialize;

use crate::supervisor;

/// What a rank says of itself.
#[derive(Deserialize)]
pub struct Rank {
    pub name: String,
    /// The launcher's variable for the number of ranks, and its value.
    world: (String, String),
    pid: i32,
    pid_space: String,
}

impl Rank {
    /// How many ranks there should be, if the launcher says. The harness may be a rank itself.
    pub fn world_size(&self) -> Option<usize> {
        let (variable, value) = &self.world;
        value.parse().ok().filter(|_| std::env::var(variable).as_ref() != Ok(value))
    }

    /// Whether it is on this machine, and has ended. Launchers let a rank go that exits with 0.
    pub fn is_gone(&self) -> bool {
        static OWN_SPACE: std::sync::LazyLock<Option<String>> = std::sync::LazyLock::new(|| {
            let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
            Some(format!(
                "{}{}",
                boot.trim(),
                std::fs::read_link("/proc/self/ns/pid").ok()?.display()
            ))
        });
        OWN_SPACE.as_ref() == Some(&self.pid_space) && !supervisor::is_alive(self.pid)
    }
}
