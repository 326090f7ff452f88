//! Ranks that find each other through a launcher's variables. The Python tests use the real
//! torchrun, and ci/suites/slurm/run the real mpirun and srun.

use std::process::Command;

use comm_lib::{Backend, Collectives, Communicator};

use crate::support::{CHILD_PASSED, child_arg, child_command, config, outputs_of};

/// A child prints the `name` of each rank of its communicator, or its init error.
fn child(name: usize, variables: &str) -> Command {
    if let Some(own) = child_arg() {
        let names = Communicator::from_launcher(&config(Backend::Host)).map(|comm| {
            let mut names = vec![0u32; comm.size()];
            comm.all_gather(&[own.parse().unwrap()], &mut names).unwrap();
            names
        });
        println!("{}", names.map_or_else(|error| error.to_string(), |it| format!("{it:?}")));
        std::process::exit(CHILD_PASSED);
    }
    let mut command = child_command(&[], &name.to_string());
    command.env_clear().env(crate::support::CHILD_ARG, name.to_string());
    command.envs(variables.split_whitespace().map(|it| it.split_once('=').unwrap()));
    command
}

#[test]
fn two_jobs_on_one_node_stay_separate() {
    for variables in [
        "RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID={job}",
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 \
         PMIX_NAMESPACE={job} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 SLURM_JOB_ID={job}",
    ] {
        let command_for = |name: usize| {
            let job = format!("{}-{}", std::process::id(), name / 2);
            child(
                name,
                &variables.replace("{rank}", &(name % 2).to_string()).replace("{job}", &job),
            )
        };
        for (name, output) in outputs_of((0..4).map(command_for)).iter().enumerate() {
            assert!(output.contains(["[0, 1]", "[2, 3]"][name / 2]), "{variables}: {output}");
        }
    }
}

#[test]
fn a_missing_or_invalid_variable_is_named() {
    for (variables, message) in [
        ("", "start this process with torchrun"),
        ("RANK=x WORLD_SIZE=2", "RANK=\"x\": expected a number"),
        ("RANK=2 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2", "there is no rank 2 among 2"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1", "set NCCL_COMM_ID to rank 0's host:port"),
        (
            "RANK=0 WORLD_SIZE=2 NCCL_COMM_ID=127.0.0.1:9 COMM_SECRET=short",
            "COMM_SECRET needs 16 or more",
        ),
    ] {
        let output = outputs_of([child(0, variables)]).remove(0);
        assert!(output.contains(message), "{output}");
    }
}
