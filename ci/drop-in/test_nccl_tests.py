"""NVIDIA's nccl-tests, from the folder that NCCL_TESTS names. They must be built with MPI=1."""

import os
import re
import subprocess
from pathlib import Path

import pytest

REDUCING = ["all_reduce", "reduce", "reduce_scatter"]
MOVING = ["all_gather", "broadcast", "alltoall", "alltoallv", "gather", "scatter", "sendrecv"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# The launcher, the GPUs of each process, and the hardware queues that its streams need.
LAYOUTS = {"one_process": ([], 4, 32), "processes": ([*MPIRUN, "-n", "3"], 1, 2)}


@pytest.mark.parametrize("graph", [0, 2], ids=["eager", "graph"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("collective", [*REDUCING, *MOVING, "hypercube"])
def test_no_value_is_wrong(collective, layout, graph):
    launcher, gpus, queues = LAYOUTS[layout]
    if collective == "hypercube" and launcher:
        launcher = [*MPIRUN, "-n", "2"]
    binary = Path(os.environ["NCCL_TESTS"]) / f"{collective}_perf"
    kinds = ["-d", "all", "-o", "all"] if collective in REDUCING else []
    sizes = ["-b", "256", "-e", "64M", "-f", "64" if kinds else "8"]
    rounds = ["-w", "1", "-n", "2", "-c", "1", "-G", str(graph)]
    ran = subprocess.run(
        [*launcher, binary, "-g", str(gpus), *kinds, *sizes, *rounds],
        env={**os.environ, "CUDA_DEVICE_MAX_CONNECTIONS": str(queues)},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(ran.stdout)
    assert ran.returncode == 0
    assert re.findall(r"Rank +(\d+) ", ran.stdout)[-1] != "0", "this build has no MPI"
    # Each row has the wrong values out of place, and then in place where that is defined.
    rows = [line.split() for line in ran.stdout.splitlines() if re.match(r" *\d+ +\d+ +\w", line)]
    assert len(rows) >= 4
    assert [row for row in rows if row[8] != "0" or row[12] not in ("0", "N/A")] == []
