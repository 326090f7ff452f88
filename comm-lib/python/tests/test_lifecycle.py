import json
import os
import runpy
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

EXAMPLE = str(Path(__file__).parent.parent / "examples" / "train.py")
START_ALONE = """
import commlib, torch, torch.distributed as dist
dist.init_process_group("commlib", store=dist.HashStore(), rank=0, world_size=1)
"""


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    env = os.environ | environment
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=55)


def test_training_under_torchrun_matches_one_process():
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", EXAMPLE]
    finished = run_python("-m", "torch.distributed.run", *launch)
    assert finished.returncode == 0, finished.stderr
    result = json.loads(finished.stdout)

    example = runpy.run_path(EXAMPLE)
    model, inputs, targets = example["make_problem"]()
    loss = example["train"](model, inputs, targets)
    parameters = torch.nn.utils.parameters_to_vector(model.parameters())
    assert result["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert result["parameters"] == pytest.approx(parameters.tolist(), abs=1e-5)


JOIN_FROM_C = """
import ctypes, os
library, comm, rank = ctypes.CDLL(os.environ["LIBRARY"]), ctypes.c_void_p(), ctypes.c_int()
assert library.commlibCommInitFromLauncher(ctypes.byref(comm)) == 0
assert library.ncclCommUserRank(comm, ctypes.byref(rank)) == 0
assert library.commlibBarrier(comm, None) == 0
os.write(1, b"%d is %s\\n" % (rank.value, os.environb[b"RANK"]))
"""


def test_the_c_interface_takes_its_rank_from_torchrun():
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]
    library = (
        os.getenv("COMMLIB_LIBRARY") or Path(__file__).parents[3] / "target/release/libnccl.so"
    )
    program = [sys.executable, "-c", JOIN_FROM_C]
    finished = run_python("-m", "torch.distributed.run", *launch, *program, LIBRARY=str(library))
    assert sorted(finished.stdout.splitlines()) == ["0 is 0", "1 is 1"], finished.stderr


def test_a_missing_library_is_explained(tmp_path):
    missing = tmp_path.resolve() / "absent.so"
    finished = run_python("-c", START_ALONE, COMMLIB_LIBRARY=str(missing))
    assert finished.returncode == 1
    assert f"found no libnccl.so at {missing}" in finished.stderr
    assert "cargo build --release" in finished.stderr


def test_the_interpreter_exits_while_a_receive_waits():
    finished = run_python("-c", START_ALONE + "dist.irecv(torch.zeros(1), 0).get_future()")
    assert finished.returncode == 0, finished.stderr


def destroy_with_work_pending(rank):
    unmatched = dist.irecv(torch.zeros(1), 1 - rank)
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True)
    assert "memfd:" in Path("/proc/self/maps").read_text()
    dist.destroy_process_group()
    assert total.item() == 2
    with pytest.raises(dist.DistBackendError):
        unmatched.wait()
    assert threading.enumerate() == [threading.main_thread()]
    assert "memfd:" not in Path("/proc/self/maps").read_text()


def test_destroying_finishes_collectives_and_frees_everything(run_ranks):
    run_ranks(destroy_with_work_pending, 2)


def absent_peer(rank):
    group = dist.new_group(timeout=timedelta(seconds=2))
    if rank == 0:
        work = dist.barrier(group, async_op=True)
        with pytest.raises(dist.DistBackendError, match="timed out after waiting"):
            work.wait(timedelta(milliseconds=10))
        with pytest.raises(dist.DistBackendError, match=r"rank 1 did not arrive .* within 2s"):
            work.wait()
    dist.barrier()


def test_a_group_keeps_its_own_timeout(run_ranks):
    run_ranks(absent_peer, 2)


def halves_of_halves(rank):
    half, _ = dist.new_subgroups(group_size=2)
    for _ in range(20):
        # Each half makes another group here, and torch gives the two the same name.
        pair, _ = dist.new_subgroups(group_size=2, group=half)
        total = torch.tensor([rank])
        dist.all_reduce(total, group=pair)
        assert total.item() == (1 if rank < 2 else 5)
        dist.destroy_process_group(pair)


def test_groups_that_share_a_name_stay_apart(run_ranks):
    run_ranks(halves_of_halves, 4)
