"""NVIDIA's nccl-tests, from the directory that NCCL_TESTS names. They must be built with MPI=1."""

import itertools
import os
import re
import subprocess
from pathlib import Path

import pytest

REDUCING = ["all_reduce", "reduce", "reduce_scatter"]
MOVING = ["all_gather", "broadcast", "alltoall", "alltoallv", "gather", "scatter", "sendrecv"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# The launcher, the GPUs of each process, and the hardware queues that its streams need.
LAYOUTS = {"one_process": ([], 4, 32), "processes": ([*MPIRUN, "-n", "4"], 1, 2)}
# In one process, hypercube puts steps that depend on each other in one group.
CASES = [*itertools.product(REDUCING + MOVING, LAYOUTS), ("hypercube", "processes")]

MODES = {"eager": [], "graph": ["-G", "2"], "registered": ["-R", "1"], "windows": ["-R", "2"]}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("collective", "layout"), CASES)
def test_no_value_is_wrong(collective, layout, mode):
    launcher, gpus, queues = LAYOUTS[layout]
    binary = Path(os.environ["NCCL_TESTS"]) / f"{collective}_perf"
    command = [*launcher, binary, "-g", str(gpus), "-w", "0", "-n", "2", *MODES[mode]]
    check([*command, "-b", "256", "-e", "64M", "-f", "8"], queues)
    if collective in REDUCING:
        check([*command, "-b", "256", "-e", "1M", "-f", "64", "-d", "all", "-o", "all"], queues)


def check(command, queues):
    ran = subprocess.run(
        [*command, "-c", "1"],
        env={**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": str(queues)},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(ran.stdout)
    assert ran.returncode == 0
    assert re.findall(r"Rank +(\d+) ", ran.stdout)[-1] != "0", "this build has no MPI"
    # Each row has the wrong values out of place, and then in place where that is defined.
    rows = [line.split() for line in ran.stdout.splitlines() if re.match(r" *\d+ +\d+ +\w", line)]
    assert len(rows) >= 7
    assert [row for row in rows if row[-5] != "0" or row[-1] not in ("0", "N/A")] == []
