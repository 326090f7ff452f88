"""Collectives that futures' callbacks start pair up the same way on every rank."""

import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

import commlib


def random_delay():
    time.sleep(random.SystemRandom().choice([0, 0, 0.001, 0.004]))


def start_sum(tensor, group=None):
    return dist.all_reduce(tensor, group=group, async_op=True).get_future()


def gradients_with_hook(rank, state, hook):
    """Yields, for several steps, every rank's gradients and the mean that plain DDP gives."""

    def make_model():
        torch.manual_seed(0)
        layers = torch.nn.Sequential(*[torch.nn.Linear(64, 64, bias=False) for _ in range(6)])
        return torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)

    def gradients(model, inputs):
        model.zero_grad()
        model(inputs).square().sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    hooked, plain = make_model(), make_model()
    hooked.register_comm_hook(state, hook)
    torch.manual_seed(rank)
    for inputs in torch.randn(12, 4, 64):
        own = gradients(hooked, inputs)
        everyones = [torch.zeros_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(everyones, own)
        yield everyones, gradients(plain, inputs)


def check_hook_averages(rank, hook):
    for everyones, mean in gradients_with_hook(rank, None, hook):
        torch.testing.assert_close(everyones, [mean] * len(everyones))


def two_step_hooks(rank):
    def hook(_state, bucket):
        def again(future):
            random_delay()
            return start_sum(future.value()[0]).wait()[0].div_(4)

        random_delay()
        return start_sum(bucket.buffer()).then(again)

    check_hook_averages(rank, hook)

    # Where there is a GPU, the hook calls `torch.cuda.synchronize` on CPU tensors too, and fails.
    torch.cuda.is_available = lambda: False
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    for everyones, _ in gradients_with_hook(rank, state, powerSGD_hook.powerSGD_hook):
        assert everyones[0].equal(everyones[1])


def test_ddp_hooks_may_start_collectives_in_callbacks(run_ranks):
    run_ranks(two_step_hooks, 2)


def hierarchical_hooks(rank):
    row, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    column, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])

    def rows_then_columns(_state, bucket):
        def across(future):
            random_delay()
            inner = start_sum(future.value()[0], column)
            return inner.then(lambda done: start_sum(done.value()[0], row).wait()[0] / 8).wait()

        # Buckets alternate, so both the caller and callbacks use each group.
        if bucket.index() % 2:
            first = start_sum(bucket.buffer(), column)
            return first.then(lambda done: start_sum(done.value()[0], row).wait()[0] / 4)
        random_delay()
        return start_sum(bucket.buffer(), row).then(across)

    check_hook_averages(rank, rows_then_columns)


def test_a_hook_may_use_two_groups(run_ranks):
    run_ranks(hierarchical_hooks, 4)


def late_attaching(rank):
    other = dist.new_group()

    def add(value, group):
        random_delay()
        return start_sum(torch.tensor([value]), group).wait()[0].item()

    for group in [None, other] * 5:
        futures = [start_sum(torch.tensor([index])) for index in range(4)]
        seconds, direct = [], []
        for index, future in enumerate(futures):
            random_delay()
            seconds.append(future.then(lambda _, i=index, g=group: add(10 + i, g)))
            direct.append(start_sum(torch.tensor([20 + index]), group))
        random_delay()
        thirds = [f.then(lambda done, g=group: add(done.value(), g)) for f in seconds]
        last = torch.futures.collect_all(futures).then(lambda _, g=group: add(99, g))
        noted = []
        futures[0].add_done_callback(lambda _, g=group, to=noted: to.append(add(77, g)))
        assert add(55, group) == 110
        assert torch.futures.wait_all(thirds) == [40, 44, 48, 52]
        assert [future.wait()[0].item() for future in direct] == [40, 42, 44, 46]
        assert (last.wait(), noted) == (198, [154])


def test_callbacks_run_in_the_order_in_which_they_were_attached(run_ranks):
    run_ranks(late_attaching, 2)


def waits_in_callbacks(rank):
    def wait_for_later(_):
        return start_sum(later.wait()[0]).wait()[0].item()

    # Rank 1 has no callbacks, and holds back until rank 0 has made all its calls.
    if rank == 0:
        chained = start_sum(torch.ones(1)).then(wait_for_later).then(lambda done: done.value() + 1)
        later = start_sum(torch.tensor([3]))
        dist.send(torch.zeros(1), 1)
        assert chained.wait() == 13
    else:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(total := torch.tensor([3]))
        dist.all_reduce(total)

    complete = start_sum(torch.ones(1))
    complete.wait()
    assert complete.then(lambda _: None).done()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        complete.then(lambda _: 1 / 0).then(lambda failed: failed.value()).wait()


def test_a_callback_may_wait_for_a_later_collective(run_ranks):
    run_ranks(waits_in_callbacks, 2)


def callbacks_that_depend_on_later_calls(rank):
    commlib._callbacks.HOLD_SECONDS = 0.1
    other = dist.new_group()

    # Rank 0's callback cannot start until a later collective of another group is over.
    if rank == 0:
        pending = start_sum(torch.ones(1)).then(lambda done: done.value()[0].item())
        dist.barrier(other)
        assert pending.wait() == 2
    else:
        dist.barrier(other)
        dist.all_reduce(torch.ones(1))

    # Here it cannot end until a later collective of its own group is over.
    if rank == 0:
        pending = start_sum(torch.ones(1)).then(lambda _: dist.recv(torch.zeros(1), 1))
        dist.send(torch.zeros(1), 1)
        dist.barrier()
        pending.wait()
    else:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        dist.send(torch.zeros(1), 0)


def test_a_callback_holds_up_what_it_depends_on_only_for_a_while(run_ranks):
    run_ranks(callbacks_that_depend_on_later_calls, 2)


def callbacks_of_messages(rank):
    def sum_on_arrival():
        arrival = dist.irecv(torch.zeros(1), 1 - rank).get_future()
        return arrival.then(lambda _: start_sum(torch.tensor([1])).wait()[0].item())

    # A callback's collective pairs with one that another rank calls itself.
    if rank == 0:
        assert sum_on_arrival().wait() == 2
    else:
        dist.send(torch.zeros(1), 0)
        dist.all_reduce(torch.tensor([1]))

    # The barrier overtakes the callback on both ranks.
    total = sum_on_arrival()
    dist.barrier()
    dist.send(torch.zeros(1), 1 - rank)
    assert total.wait() == 2

    # Rank 0 calls the callback's all_reduce first, and rank 1 the other one.
    total = sum_on_arrival()
    dist.barrier()
    if rank == 1:
        direct = start_sum(torch.tensor([5]))
        dist.send(torch.zeros(1), 0, tag=1)
    else:
        dist.recv(torch.zeros(1), 1, tag=1)
    dist.send(torch.zeros(1), 1 - rank)
    with pytest.raises(RuntimeError, match="not at the same point on every rank"):
        total.wait()
    if rank == 1:
        with pytest.raises(RuntimeError, match="disagree"):
            direct.wait()


def test_a_message_s_callback_that_is_out_of_order_fails(run_ranks):
    run_ranks(callbacks_of_messages, 2)


def overtaken_on_one_rank(rank):
    commlib._callbacks.HOLD_SECONDS = 0.1 if rank else 20
    other = dist.new_group()

    def slowly(_):
        time.sleep(0.5)
        return start_sum(torch.ones(1), other).wait()

    # Rank 0 joins the first sum last, so its future is not complete on rank 1.
    if rank == 0:
        dist.recv(torch.zeros(1), 1)
    first = start_sum(torch.ones(1)).then(slowly)
    if rank == 1:
        dist.send(torch.zeros(1), 0)
    with pytest.raises(RuntimeError, match=r"disagree|same point"):
        torch.futures.wait_all([first, start_sum(torch.ones(1), other)])


def test_a_callback_that_is_passed_on_some_ranks_ends_in_an_error(run_ranks):
    run_ranks(overtaken_on_one_rank, 2)


def many_callbacks(_rank):
    world, most = dist.group.WORLD, 0

    def linger(_):
        nonlocal most
        most = max(most, threading.active_count())
        time.sleep(0.02)

    # Callbacks of messages run side by side, and those of collectives one at a time.
    futures = [world.recv([torch.zeros(1)], 0, 0).get_future().then(linger) for _ in range(600)]
    for _ in futures:
        world.send([torch.zeros(1)], 0, 0)
    futures += [start_sum(torch.ones(1)).then(linger) for _ in range(20)]
    torch.futures.wait_all(futures)
    assert most < 64

    deadline = time.monotonic() + 10
    while threading.active_count() > 3:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_threads_stay_few_and_end_when_idle(run_ranks):
    run_ranks(many_callbacks, 1)
