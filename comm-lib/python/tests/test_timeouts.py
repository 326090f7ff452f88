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


def messages_posted_early(rank):
    group = dist.new_group()
    set_timeout(timedelta(seconds=1), group)
    # Too large for the library's buffers, so the send cannot end before its receive.
    large, small = torch.full((8 << 20,), float(rank)), torch.full((1,), float(rank))
    if rank == 0:
        works = dist.isend(large, 1, group), dist.irecv(small, 1, group)
        time.sleep(2)
        for work in works:
            work.wait()
    else:
        time.sleep(2)
        dist.recv(large, 0, group)
        dist.send(small, 0, group)
    assert (large.sum().item(), small.item()) == (0, 1)


def test_a_message_s_timeout_starts_at_its_wait(run_ranks):
    run_ranks(messages_posted_early, 2)


def receive_through_a_callback(*arguments):
    dist.irecv(*arguments).get_future().then(lambda future: future.value()).wait()


def unanswered_messages(rank):
    large = torch.zeros(8 << 20)
    for action, wait in [
        ("send a message with tag 7", dist.recv),
        ("receive the message with tag 7", dist.send),
        ("send a message with tag 7", receive_through_a_callback),
    ]:
        group = dist.new_group()
        set_timeout(SHORT, group)
        if rank == 0:
            with pytest.raises(RuntimeError, match=f"rank 1 did not {action}.* within 0.2s"):
                wait(large, 1, group, 7)
        dist.barrier()

    group = dist.new_group()
    set_timeout(SHORT, group)
    if rank == 0:
        work = dist.isend(large, 1, group)
        dist.destroy_process_group(group)
        with pytest.raises(dist.DistBackendError, match="rank 1 did not receive"):
            work.wait()
    dist.barrier()


def test_every_way_to_wait_for_a_message_times_out(run_ranks):
    run_ranks(unanswered_messages, 2)
