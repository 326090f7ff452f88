"""What PyTorch's own suite leaves out, or runs only for back ends that it knows by name."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional


def all_reduce_values(rank):
    # PyTorch's own tests of all_reduce never look at the result.
    sources = torch.randint(1, 5, [3, 70_001], generator=torch.Generator().manual_seed(0)) * 3
    for dtype in torch.int32, torch.int64, torch.float16, torch.float32, torch.float64:
        for op, expected in [
            (ReduceOp.SUM, sources.sum(0)),
            (ReduceOp.PRODUCT, sources.prod(0)),
            (ReduceOp.MIN, sources.amin(0)),
            (ReduceOp.MAX, sources.amax(0)),
            (ReduceOp.AVG, sources.sum(0) // 3),
        ]:
            values = sources[rank].to(dtype, copy=True)
            dist.all_reduce(values, op)
            assert values.equal(expected.to(dtype)), (op, dtype)

    coalesced = [torch.tensor([rank + 1j]), torch.full([2], float(rank))]
    with pytest.warns(FutureWarning):
        dist.all_reduce_coalesced(coalesced)
    assert [tensor.tolist() for tensor in coalesced] == [[3 + 3j], [3, 3]]

    pair = dist.new_group([0, 2])
    if rank != 1:
        total = torch.tensor(10 + rank)
        dist.all_reduce(total, group=pair)
        assert total.item() == 22


def test_all_reduce_gives_the_right_values(run_ranks):
    run_ranks(all_reduce_values, 3)


def objects(rank):
    shared, own, sent = [{"from": rank}], [None], [rank]
    dist.broadcast_object_list(shared, src=1)
    dist.scatter_object_list(own, ["a", "bb" * 100], src=0)
    if rank == 0:
        dist.send_object_list(sent, 1)
    else:
        dist.recv_object_list(sent, 0)
    assert (shared, own, sent) == ([{"from": 1}], [["a", "bb" * 100][rank]], [0])


def test_objects_travel(run_ranks):
    run_ranks(objects, 2)


def uneven_parts(rank):
    def part(sender, receiver):
        # Rank 0 sends itself nothing, and the longer parts overfill the ring.
        return torch.arange(30_000 * (2 * sender + receiver)) + 10 * sender + receiver

    outgoing = [part(rank, peer) for peer in range(3)]
    expected = [part(peer, rank) for peer in range(3)]
    output = torch.zeros_like(torch.cat(expected))
    splits = [len(p) for p in expected], [len(p) for p in outgoing]
    dist.all_to_all_single(output, torch.cat(outgoing), *splits)
    assert output.equal(torch.cat(expected))

    outputs = [torch.zeros_like(p) for p in expected]
    dist.all_to_all(outputs, outgoing)
    assert all(map(torch.equal, outputs, expected))

    gathered = [torch.zeros(peer + 1) for peer in range(3)]
    dist.all_gather(gathered, torch.full([rank + 1], float(rank)))
    assert [p.tolist() for p in gathered] == [[0], [1, 1], [2, 2, 2]]

    share = torch.zeros(rank + 1)
    dist.reduce_scatter(share, gathered)
    assert share.tolist() == [3 * rank] * (rank + 1)
    assert [p.tolist() for p in gathered] == [[0], [1, 1], [2, 2, 2]]


def test_parts_may_be_uneven(run_ranks):
    run_ranks(uneven_parts, 3)


def awkward_tensors(rank):
    matrix = torch.full([2, 2], rank + 1.0)
    dist.all_reduce(matrix[:, 0], async_op=True).wait()
    assert matrix.tolist() == [[3, rank + 1]] * 2

    with torch.inference_mode():
        matrix = torch.full([2, 2], rank + 1.0)
        dist.broadcast(matrix[:, 1], src=1, async_op=True).wait()
    assert matrix.tolist() == [[rank + 1, 2]] * 2

    in_place = torch.arange(200_000) + rank
    dist.all_to_all_single(in_place, in_place)
    half = torch.arange(100_000) + 100_000 * rank
    assert in_place.equal(torch.cat([half, half + 1]))

    share = torch.zeros(1, dtype=torch.cfloat)
    dist.reduce_scatter_tensor(share, torch.tensor([1 + 2j, 3 + 4j]).conj())
    assert share.item() == [2 - 4j, 6 - 8j][rank]


def test_tensors_may_be_strided_aliased_or_conjugated(run_ranks):
    run_ranks(awkward_tensors, 2)


def reductions_the_library_lacks(rank):
    flags = [[True, True, False, False], [True, False, True, False]]
    numbers = [[12, -1, 300, 0], [10, 5, 300, 7]]
    for values, dtype, op, expected in [
        (flags, torch.bool, ReduceOp.SUM, [True, True, True, False]),
        (flags, torch.bool, ReduceOp.PRODUCT, [True, False, False, False]),
        (flags, torch.bool, ReduceOp.BXOR, [False, True, True, False]),
        (numbers, torch.int16, ReduceOp.SUM, [22, 4, 600, 7]),
        (numbers, torch.int16, ReduceOp.BAND, [8, 5, 300, 0]),
        (numbers, torch.int64, ReduceOp.BOR, [14, -1, 300, 7]),
    ]:
        source = torch.tensor(values[rank], dtype=dtype)
        everywhere, at_root, share = source.clone(), source.clone(), source.new_zeros(2)
        dist.all_reduce(everywhere, op)
        dist.reduce(at_root, 1, op)
        dist.reduce_scatter_tensor(share, source, op)
        assert everywhere.tolist() == expected
        assert at_root.tolist() == (expected if rank == 1 else values[0])
        assert share.tolist() == expected[2 * rank : 2 * rank + 2]


def test_bool_short_and_bitwise_reductions(run_ranks):
    run_ranks(reductions_the_library_lacks, 2)


def asynchronous_calls(rank):
    first, second = torch.ones(1), torch.full([1], 5.0)

    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    # Rank 1 holds back until rank 0 has returned from its call.
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(first, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.send(torch.zeros(1), 1)
    dist.all_reduce(second)
    assert (first.item(), second.item()) == (2, 10)

    chained = dist.all_reduce(first, async_op=True).get_future().then(reduce_again)
    assert chained.wait()[0].item() == 8
    assert functional.all_reduce(second, "sum", dist.group.WORLD).tolist() == [20]


def test_asynchronous_calls_return_early_and_keep_their_order(run_ranks):
    run_ranks(asynchronous_calls, 2)


def refusals(rank):
    halve, rotate = map(dist._make_nccl_premul_sum, [0.5, torch.tensor(1j)])
    for call, message in [
        (lambda: dist.all_reduce(torch.tensor([2]), halve), "PREMUL_SUM on torch.int64"),
        (lambda: dist.all_reduce(torch.tensor([2j]), rotate), "must be real"),
        (lambda: dist.all_reduce(torch.ones(2, device="meta")), "only CPU tensors"),
        (lambda: dist.all_reduce(torch.ones(2).to_sparse()), "does not support sparse"),
        (lambda: dist.all_reduce(torch.ones(2), ReduceOp.BOR), "BOR on torch.float32"),
        (lambda: dist.all_gather_into_tensor(torch.ones(3), torch.ones(2)), "needs 4 elements"),
        (lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)), "cannot split 3 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2


def test_refused_calls_leave_the_group_usable(run_ranks):
    run_ranks(refusals, 2)


def disagreement(rank):
    work = dist.all_reduce(torch.ones(3 + rank), async_op=True)
    future = work.get_future()
    with pytest.raises(dist.DistBackendError, match="disagree"):
        work.wait()
    with pytest.raises(RuntimeError, match="disagree"):
        future.wait()
    with pytest.raises(dist.DistBackendError, match="an earlier operation failed"):
        dist.barrier()


def test_an_error_reaches_wait_the_future_and_later_calls(run_ranks):
    run_ranks(disagreement, 2)


def peer_leaves_during_training(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    if rank == 0:
        with pytest.raises(RuntimeError, match="rank 1 left"):
            model(torch.ones(2)).sum().backward()


def test_an_error_reaches_ddp(run_ranks):
    run_ranks(peer_leaves_during_training, 2)
