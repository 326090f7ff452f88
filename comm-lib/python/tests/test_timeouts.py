import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

SHORT, LONG = timedelta(seconds=0.2), timedelta(seconds=20)

set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


def changed_timeouts(rank):
    warnings.simplefilter("error")  # torch only warns if it cannot set a timeout.
    group = dist.new_group()
    set_timeout(SHORT, group)
    if rank == 0:
        # The new limit is also for a wait that has begun.
        work = dist.barrier(group, async_op=True)
        set_timeout(LONG, group)
        work.wait()
        set_timeout(SHORT, group)
        with pytest.raises(dist.DistBackendError, match="timeout passed"):
            dist.recv(torch.zeros(1), 1, group)
        with pytest.raises(dist.DistBackendError, match="timeout passed"):
            dist.barrier(group)
    else:
        time.sleep(0.6)
        dist.barrier(group)
    dist.barrier()


def test_a_group_s_timeout_can_be_changed(run_ranks):
    run_ranks(changed_timeouts, 2)


def timeouts_of_calls(rank):
    one, two = torch.ones(1), torch.ones(2)
    for name, options, *arguments in [
        ("barrier", c10d.BarrierOptions()),
        ("allreduce", c10d.AllreduceOptions(), [one]),
        ("allreduce_coalesced", c10d.AllreduceCoalescedOptions(), [one, two]),
        ("broadcast", c10d.BroadcastOptions(), [one]),
        ("reduce", c10d.ReduceOptions(), [one]),
        ("_allgather_base", c10d.AllgatherOptions(), two, one),
        ("_reduce_scatter_base", c10d.ReduceScatterOptions(), one, two),
        ("gather", c10d.GatherOptions(), [list(two.split(1))], [one]),
        ("scatter", c10d.ScatterOptions(), [one], []),
        ("alltoall_base", c10d.AllToAllOptions(), two, two, [], []),
    ]:
        group = dist.new_group()
        options.timeout, options.asyncOp = timedelta(milliseconds=30), False
        if name in ("broadcast", "scatter"):
            options.rootRank = 1
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="timeout passed"):
                getattr(group, name)(*arguments, options).wait(timedelta(seconds=5))
        dist.barrier()

    # A call's timeout may be longer than the group's, and ends with the call.
    group = dist.new_group()
    set_timeout(SHORT, group)
    time.sleep(0.6 * rank)
    group.allreduce(one, timeout=LONG).wait()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="timeout passed"):
            group.barrier().wait(timedelta(seconds=5))
    dist.barrier()


def test_a_call_may_have_its_own_timeout(run_ranks):
    run_ranks(timeouts_of_calls, 2)
