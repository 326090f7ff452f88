import multiprocessing
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import commlib  # noqa: F401

os.environ["NCCL_SOCKET_IFNAME"] = "lo"

# The server imports torch once for all ranks, and has no threads for a fork to lose.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch"])


def _rank_main(body, rank, size, store_path, hosts):
    if hosts:
        os.environ["NCCL_HOSTID"] = hosts[rank]
    torch.set_num_threads(1)
    store = dist.FileStore(store_path, size)
    timeout = timedelta(seconds=20)
    dist.init_process_group("commlib", store=store, rank=rank, world_size=size, timeout=timeout)
    body(rank)
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def run_ranks(tmp_path):
    """Runs `body(rank)` in each process of a new group. Every one must succeed.

    `hosts` names the node that each rank claims to be on.
    """

    def run(body, size, hosts=None):
        store_path = str(tmp_path / "store")
        ranks = [
            _CONTEXT.Process(target=_rank_main, args=(body, rank, size, store_path, hosts))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 40
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        exit_codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
        assert exit_codes == [0] * size

    return run
