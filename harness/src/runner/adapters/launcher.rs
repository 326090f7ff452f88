//! Puts a test's command behind the suite's launcher.

use std::path::Path;
use std::process::Command;

use crate::runner::environment::{self, Environment};
use crate::supervisor::variable;
use harness_triage::error::Result;

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
/// Slurm resets the variable in each rank to all the GPUs of the step. This script selects the
/// test's GPUs again. `$0` is the harness's value, and `$1` their positions among the job's GPUs,
/// or `-` if only those exact names will do. A rank that was given fewer GPUs keeps them.
const KEEP_GPUS: &str = r#"own=$0 places=$1; shift
if [ "$places" != - ] && [ -n "$CUDA_VISIBLE_DEVICES" ] && [ "$CUDA_VISIBLE_DEVICES" != "$own" ]; then
    count=$(($(echo "$places" | tr -cd , | wc -c) + 1))
    own=$(echo "$CUDA_VISIBLE_DEVICES," | cut -d, -f"$places")
    [ -n "$(echo "$own," | cut -d, -f"$count")" ] || own=$(echo "$CUDA_VISIBLE_DEVICES" | cut -d, -f"1-$count")
fi
CUDA_VISIBLE_DEVICES=$own exec "$@""#;
/// srun's options whose value may be, or be named like, a program.
const SRUN_OPTIONS: &str = "-J --job-name -p --partition -A --account -q --qos -w --nodelist \
    -x --exclude -C --constraint -o --output -e --error --reservation --comment --container-name \
    --prolog --epilog --task-prolog --task-epilog";

/// The GPUs that the harness has chosen for a test.
pub struct AssignedGpus {
    /// The value of `CUDA_VISIBLE_DEVICES`.
    pub names: String,
    /// Positions among the job's GPUs. `None` for virtual GPUs, which no launcher knows.
    pub indices: Option<Vec<usize>>,
}

impl AssignedGpus {
    /// `confined` is an empty command that has been given its GPUs.
    pub fn of(confined: &Command, indices: Option<&[usize]>) -> Option<Self> {
        let (_, names) = confined.get_envs().find(|(name, _)| *name == VISIBLE_DEVICES)?;
        let indices = indices.filter(|indices| !indices.is_empty()).map(<[usize]>::to_vec);
        Some(Self { names: names?.to_string_lossy().into_owned(), indices })
    }
}

pub fn launch(
    environment: &Environment,
    launcher: &[String],
    command: &Command,
    share: Option<AssignedGpus>,
) -> Result<Command> {
    let rank = share.and_then(|share| Some((start_of_rank(environment, launcher)?, share)));
    let mut launch = match rank {
        None => environment.command(launcher)?,
        Some((start, AssignedGpus { names, indices })) => {
            let position = |index: usize| (index + 1).to_string();
            let positions = indices.map(|all| Vec::from_iter(all.into_iter().map(position)));
            let positions = positions.map_or("-".into(), |all| all.join(","));
            let mut launch = environment.command(&launcher[..start])?;
            launch.args(["/bin/sh", "-c", KEEP_GPUS, &names, &positions]);
            launch.args(launcher[start..].iter().map(|word| environment.expand(word)));
            launch
        }
    };
    launch = environment::with_launcher(launch, command);
    // By itself, srun waits for ever for the peers of a rank that has died.
    if variable(&launch, "SLURM_KILL_BAD_EXIT").is_none() {
        launch.env("SLURM_KILL_BAD_EXIT", "1");
    }
    Ok(launch)
}

/// The index of the first word that srun runs as a rank, if the launcher uses srun. A sanitizer
/// among those words must start the test directly, so the GPU script goes before them.
fn start_of_rank(environment: &Environment, launcher: &[String]) -> Option<usize> {
    let is_srun = |word: &String| Path::new(word).file_name().is_some_and(|name| name == "srun");
    let Some(srun) = launcher.iter().position(is_srun) else {
        let has_srun = |text: &str| harness_triage::text::words(text).any(|word| word == "srun");
        let script = || std::fs::read_to_string(environment.find(launcher.first()?).ok()?).ok();
        let uses_srun = launcher.iter().any(|word| has_srun(word))
            || script().is_some_and(|text| has_srun(&text));
        return uses_srun.then_some(launcher.len());
    };
    let is_program = |at: &usize| {
        !super::is_one_of(SRUN_OPTIONS, &launcher[at - 1])
            && environment.find(&launcher[*at]).is_ok()
    };
    Some((srun + 1..launcher.len()).find(is_program).unwrap_or(launcher.len()))
}
