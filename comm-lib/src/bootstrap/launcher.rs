//! What torchrun, mpirun and srun tell the processes that they start.

use crate::env::{invalid_setting, variable};
use crate::{Error, Result, UniqueId};

/// The names of one launcher's variables.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
    /// Together these variables identify a job on a node.
    job: &'static [&'static str],
}

/// The innermost first: srun may start torchrun or mpirun.
const LAUNCHERS: [Launcher; 3] = [
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_size: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// This process's rank in its job.
pub(crate) struct Launch {
    pub id: UniqueId,
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
}

impl Launch {
    pub fn from_env() -> Result<Self> {
        let is_present =
            |launcher: &&Launcher| variable(launcher.rank).and(variable(launcher.size)).is_some();
        let launcher = LAUNCHERS.iter().find(is_present).ok_or_else(|| {
            Error::usage("start this process with torchrun, Open MPI's mpirun or srun, or set RANK and WORLD_SIZE")
        })?;
        let (rank, size) = (number(launcher.rank)?, number(launcher.size)?);
        let id = match UniqueId::from_address_variable()? {
            Some(id) => id,
            None if size == 1 => UniqueId::local()?,
            // A Unix socket admits only the same user, so a job on one node needs no secret.
            None if variable(launcher.local_size) == variable(launcher.size) => {
                let job: Vec<_> = launcher.job.iter().map(|name| variable(name)).collect();
                UniqueId::derived(&format!("{:?}", (rustix::process::geteuid(), job)), "", None)
            }
            None => {
                return Err(Error::usage(
                    "the ranks may be on several nodes: set NCCL_COMM_ID to rank 0's host:port",
                ));
            }
        };
        Ok(Self { id, rank, size, local_rank: number(launcher.local_rank)? })
    }
}

/// 0 if it is not set.
fn number(name: &str) -> Result<usize> {
    let parse =
        |text: String| text.parse().map_err(|_| invalid_setting(name, &text, "expected a number"));
    variable(name).map_or(Ok(0), parse)
}
