"""Whatever a signal handler raises, and wherever, the groups stay in working order."""

import contextlib
import dis
import itertools
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import commlib

PACKAGE = str(Path(commlib.__file__).parent)


@contextlib.contextmanager
def interrupt_at(step):
    """Raises at one of the places in our package where Python runs signal handlers.

    Those are the start of a function, the end of a call and the end of a loop's round.
    """
    steps = itertools.count()

    def reach():
        if next(steps) == step:
            raise KeyboardInterrupt

    def trace_call(frame, _event, _argument):
        # Python drops an exception that comes while it runs a destructor.
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_name == "__del__":
            return None
        previous = ""

        def trace_opcode(frame, event, _argument):
            nonlocal previous
            if event == "opcode":
                if previous.startswith(("CALL", "JUMP_BACKWARD")):
                    reach()
                previous = dis.opname[frame.f_code.co_code[frame.f_lasti]]
            return trace_opcode

        reach()
        frame.f_trace_opcodes = True
        return trace_opcode

    sys.settrace(trace_call)
    try:
        yield
    finally:
        sys.settrace(None)


def check_groups(*groups):
    for group in groups:
        for is_async in False, True:
            output = torch.zeros(2 * group.size())
            work = dist.all_gather_into_tensor(output, torch.ones(2), group, is_async)
            if work:
                work.wait()
            assert output.tolist() == [1] * len(output)


def exchange(tag):
    received = torch.zeros(1)
    works = (
        dist.group.WORLD.recv([received], 0, tag),
        dist.group.WORLD.send([torch.ones(1)], 0, tag),
    )
    for work in works:
        work.wait()
    assert received.item() == 1


def chain():
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    future.then(lambda _: dist.barrier()).wait()


TAGS = itertools.count()
CALLS = [
    lambda: dist.all_reduce(torch.ones(4)),
    lambda: dist.all_reduce(torch.ones(4)[::2], dist._make_nccl_premul_sum(2.0)),
    lambda: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    lambda: dist.all_to_all_single(torch.ones(2), torch.ones(2)),
    lambda: dist.group.WORLD.allreduce_coalesced([torch.ones(1), torch.ones(2)]).wait(),
    lambda: exchange(next(TAGS)),
    chain,
]


def interrupted_everywhere(_rank):
    other = dist.new_group()
    for call in CALLS:
        for step in itertools.count():
            try:
                with interrupt_at(step):
                    call()
                break
            except KeyboardInterrupt:
                check_groups(other, dist.group.WORLD)
                exchange(next(TAGS))
        assert step > 20
    dist.destroy_process_group()
    assert threading.enumerate() == [threading.main_thread()]


def test_an_interrupt_at_any_step_leaves_the_groups_working(run_ranks):
    run_ranks(interrupted_everywhere, 1)


def interrupted_while_destroying(_rank):
    for step in itertools.count():
        group = dist.new_group()
        try:
            with interrupt_at(step):
                group.shutdown()
            break
        except KeyboardInterrupt:
            dist.destroy_process_group(group)
    dist.destroy_process_group()
    assert threading.enumerate() == [threading.main_thread()]


def test_an_interrupted_destroy_can_be_repeated(run_ranks):
    run_ranks(interrupted_while_destroying, 1)


def interrupted_by_signals(_rank):
    other = dist.new_group()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for call in CALLS * 200:
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                call()
            time.sleep(0.01)
        check_groups(other, dist.group.WORLD)
    exchange(next(TAGS))


def test_real_signals_leave_the_groups_working(run_ranks):
    run_ranks(interrupted_by_signals, 1)


def interrupted_while_a_peer_is_late(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    total, parts = torch.ones(1), [torch.zeros(1), torch.zeros(2)]
    for call in (
        lambda: dist.all_reduce(total),
        lambda: dist.all_gather(parts, torch.ones(rank + 1)),
    ):
        dist.barrier()
        if rank == 0:
            with pytest.raises(KeyboardInterrupt) as caught:
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                call()
        else:
            time.sleep(0.6)
            call()
    dist.barrier()
    assert (total.item(), torch.cat(parts).tolist()) == (2, [1, 1, 1])
    dist.destroy_process_group()
    if rank == 0:
        assert caught.tb and "memfd:" not in Path("/proc/self/maps").read_text()


def test_an_interrupted_collective_still_finishes_and_keeps_the_ranks_in_step(run_ranks):
    run_ranks(interrupted_while_a_peer_is_late, 2)


def handler_calls_collectives(rank):
    # torch's first barrier looks for GPUs, which can take longer than the timer below.
    dist.barrier()
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: check_groups(dist.group.WORLD))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        dist.barrier()
    else:
        time.sleep(0.6)
        dist.barrier()
        check_groups(dist.group.WORLD)
    dist.barrier()


def test_a_signal_handler_may_call_collectives(run_ranks):
    run_ranks(handler_calls_collectives, 2)
