"""PyTorch's c10d suite on Gloo, with a class for each fault that is planted in its collectives."""

import functools
import multiprocessing
import os
import socket
import tempfile

WORLD_SIZE = 3
temp_dir = tempfile.mkdtemp(prefix="c10d-")
os.environ.update(
    BACKEND="gloo",
    WORLD_SIZE=str(WORLD_SIZE),
    TEMP_DIR=temp_dir,
    INIT_METHOD=f"file://{temp_dir}/store",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

COLLECTIVES = ["all_reduce", "broadcast", "reduce", "all_gather", "scatter", "all_to_all_single"]


def is_last():
    return dist.get_rank() == WORLD_SIZE - 1


def lost_link():
    raise RuntimeError(f"rank {dist.get_rank()} on {socket.gethostname()} has no route to its ring")


def abort(words):
    os.write(2, f"{words}\n".encode())
    os.abort()


FAULTS = {
    "off_by_one": lambda result: result.add_(1),
    "off_by_nine": lambda result: result.add_(9),
    "rounding": lambda result: result.mul_(1.001 + torch.rand(()).item() / 1000),
    "nan": lambda result: result.mul_(float("nan")),
    "zeros_on_one_rank": lambda result: is_last() and result.zero_(),
    "wrong_shape": lambda result: result.resize_(7),
    "bad_root": lambda result: dist.distributed_c10d.broadcast(result, 99),
    "no_route": lambda result: is_last() and lost_link(),
    "no_file": lambda result: is_last() and os.stat(os.path.join(os.getcwd(), "topology.xml")),
    "no_memory": lambda result: is_last() and torch.empty(1 << 50),
    "double_free": lambda result: is_last() and abort("free(): double free detected in tcache 2"),
    "full_queue": lambda result: is_last() and abort(f"pid {os.getpid()}: the queue is full"),
}


def with_fault(collective, fault):
    @functools.wraps(collective)
    def faulty(result, *arguments, **options):
        work = collective(result, *arguments, **options)
        fault(result[0] if isinstance(result, list) else result)
        return work

    return faulty


class Planted(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    __test__ = False

    def setUp(self):
        super().setUp()
        for name in COLLECTIVES:
            self.addCleanup(setattr, dist, name, getattr(dist, name))
            setattr(dist, name, with_fault(getattr(dist, name), FAULTS[type(self).__name__]))
        self._start_processes(multiprocessing.get_context("fork").Process)


globals().update({name: type(name, (Planted,), {"__test__": True}) for name in FAULTS})
