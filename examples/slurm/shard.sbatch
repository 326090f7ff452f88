#!/usr/bin/env bash
#SBATCH --job-name=harness-shard
#SBATCH --ntasks=2              # as many as the suites' launchers start
#SBATCH --time=60
#SBATCH --signal=B:TERM@120     # time to stop the tests and save what has run
#SBATCH --requeue
#SBATCH --open-mode=append      # a requeue keeps the log
set -euo pipefail
dir=$1/shards/$SLURM_ARRAY_TASK_ID shard=$SLURM_ARRAY_TASK_ID/$2
shift 2

# exec, because the signal goes to this process alone.
if [ -e "$dir/record.jsonl" ]; then
  exec harness run --resume "$dir"
fi
exec harness run --shard "$shard" --out "$dir" "$@"
