"""Wrapped and overlapping tensors, and the short forms of ProcessGroup's methods."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.testing._internal.two_tensor import TwoTensor


def functional_results(rank):
    world = dist.group.WORLD

    def twos(*shape):
        result = functional.all_reduce(torch.ones(shape), "sum", world)
        assert type(result) is functional.AsyncCollectiveTensor
        return result

    def assert_hold(tensors, value):
        values = [tensor.tolist() for tensor in tensors]
        assert values == [[value] * len(tensor) for tensor in tensors], values

    dist.all_reduce(row := twos(2, 4)[1])
    dist.all_reduce(whole := twos(3))
    dist.reduce(at_root := twos(2), 0)
    dist.reduce_scatter_tensor(share := twos(1), twos(2))
    dist.reduce_scatter(list_share := twos(1), [twos(1), twos(1)])
    world.allreduce_coalesced(coalesced := [twos(1), twos(2)]).wait()
    assert_hold([row, whole, share, list_share, *coalesced], 4)
    assert_hold([at_root], 4 - 2 * rank)

    def threes(count):
        return functional.all_reduce(torch.full([count], 1.5), "sum", world)

    candidates = threes(2), twos(2)
    dist.broadcast(shared := candidates[rank], 0)
    dist.all_gather_into_tensor(gathered := twos(2), threes(1))
    dist.all_gather(parts := [twos(1), twos(1)], threes(1))
    dist.all_to_all_single(swapped := twos(2), threes(2))
    dist.all_to_all(swapped_parts := [twos(1), twos(1)], [threes(1), threes(1)])
    sources, outputs = [threes(1), threes(1)], [twos(1), twos(1)]
    dist.scatter(own := twos(1), None if rank else sources, 0)
    dist.gather(threes(1), None if rank else outputs, 0)
    sent, received = threes(2), twos(2)
    sending = dist.isend(sent, 1 - rank)
    dist.recv(received, 1 - rank)
    sending.wait()
    assert_hold([shared, gathered, *parts, swapped, *swapped_parts, own, received], 3)
    assert_hold(outputs, 3 - rank)


def test_a_functional_collective_s_result_is_a_valid_argument(run_ranks):
    run_ranks(functional_results, 2)


def unusable_tensors(rank):
    world, good, freed = dist.group.WORLD, torch.ones(4), torch.ones(8)
    freed_view = freed[4:]
    freed.untyped_storage().resize_(0)
    wrapper = TwoTensor(torch.ones(8), torch.ones(8))
    cases = [(bad, "no memory of its own") for bad in (wrapper[:4], wrapper[4:], freed_view)]
    for bad, message in cases:
        with pytest.raises(ValueError, match=message):
            world.send([bad], 1 - rank, 0)
    windows = torch.ones(3).unfold(0, 2, 1)
    sparse_windows = torch.ones(9).as_strided([2, 2], [4, 4])
    cases += [(bad, "share memory") for bad in (torch.ones(1).expand(4), windows, sparse_windows)]
    for bad, message in cases:
        for method, *arguments in [
            (world.allreduce, bad),
            (world.allreduce_coalesced, [good, bad]),
            (world.broadcast, bad, 1 - rank),
            (world.reduce, bad, rank),
            (world.allgather, [good, bad], good),
            (world._allgather_base, bad, torch.ones(2)),
            (world.reduce_scatter, bad, [good, good]),
            (world._reduce_scatter_base, bad, torch.ones(8)),
            (world.gather, [good, bad], good, rank),
            (world.scatter, bad, [], 1 - rank),
            (world.alltoall, [good, bad], [good, good]),
            (world.alltoall_base, bad, good, [], []),
            (world.recv, [bad], 1 - rank, 0),
        ]:
            with pytest.raises(ValueError, match=message):
                method(*arguments)

    # An input may repeat its elements, and an output's dimensions may interleave.
    interleaved = torch.zeros(8).as_strided([3, 2], [2, 3])
    dist.all_gather_into_tensor(interleaved, torch.ones(1).expand(3))
    dist.all_reduce(torch.nn.Parameter(good))
    assert (interleaved.sum(), good.sum()) == (6, 8)


def test_tensors_without_usable_memory_are_refused(run_ranks):
    run_ranks(unusable_tensors, 2)


def overlapping_tensors(rank):
    def values(of=rank):
        return torch.arange(6.0) + 10 * of

    total = values(0) + values(1)
    for start in range(4):
        part = slice(start, start + 3)
        whole = values()
        dist.reduce_scatter_tensor(whole[part], whole)
        assert whole[part].equal(total.chunk(2)[rank])
        whole = values()
        dist.all_gather_into_tensor(whole, whole[part])
        assert whole.equal(torch.cat([values(0)[part], values(1)[part]]))

    # These two share memory, but not a storage.
    memory = values().numpy()
    output = torch.from_numpy(memory[1:5])
    dist.all_to_all_single(output, torch.from_numpy(memory[:4]))
    assert output.equal(torch.cat([values(peer)[:4].chunk(2)[rank] for peer in range(2)]))

    whole = values()
    dist.group.WORLD.allreduce_coalesced([whole[:4], whole[2:]]).wait()
    assert whole.equal(total)


def test_an_output_may_overlap_its_input(run_ranks):
    run_ranks(overlapping_tensors, 2)


def short_forms(rank):
    world, minute = dist.group.WORLD, timedelta(minutes=1)

    def own():
        return torch.tensor([rank + 1])

    def pair():
        return [torch.tensor([3]), torch.tensor([4])]

    for work, expected in [
        (world.allreduce([own()]), [3]),
        (world.allreduce([own()], ReduceOp.MAX), [2]),
        (world.allreduce(own(), op=ReduceOp.MIN, timeout=minute), [1]),
        (world.allreduce(tensor=own()), [3]),
        (world.allreduce(tensors=[own()], opts=dist.AllreduceOptions()), [3]),
        (world.broadcast(own(), 1), [2]),
        (world.broadcast(own(), root=0, timeout=None), [1]),
        (world.reduce(own(), 0, ReduceOp.MAX, minute), [2]),
        (world.allgather(pair(), own()), [1, 2]),
        (world.gather(pair() if rank else [], own(), 1), [1, 2] if rank else []),
        (world.scatter(own(), pair() if rank else [], root=1), [3 + rank]),
        (world.reduce_scatter(output=own(), input=pair(), op=ReduceOp.SUM), [6 + 2 * rank]),
        (world.alltoall_base(torch.cat(pair()), torch.cat(pair()), [], [], minute), [3 + rank] * 2),
        (world.barrier(minute), []),
        (world.barrier(), []),
    ]:
        assert [value for tensor in work.result() for value in tensor.tolist()] == expected
    with pytest.raises(TypeError):
        world.broadcast(own(), 0, root=0)

    # Older versions of torch have no function that calls this.
    output = torch.zeros(2, dtype=torch.int64)
    world.gather_single(output, own()).wait()
    assert output.tolist() == ([0, 0] if rank else [1, 2])


def test_methods_take_their_short_forms(run_ranks):
    run_ranks(short_forms, 2)
