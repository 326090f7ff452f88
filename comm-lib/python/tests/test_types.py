"""Element types that need more than their bytes moved."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

COMPLEX_TYPES = [torch.complex32, torch.complex64, torch.complex128]
FP8_TYPES = [torch.float8_e4m3fn, torch.float8_e5m2]


def assert_holds(tensor, expected):
    # torch can neither compare nor add most narrow types.
    assert tensor.to(expected.dtype).tolist() == expected.tolist(), tensor.dtype


def every_operation(dtype, rank):
    rows = torch.tensor([[1 + 2j, 3 - 1j], [5 + 4j, -1 + 3j]])
    rows = rows if dtype.is_complex else rows.real
    total = rows.sum(0)

    def own():
        return rows[rank].to(dtype, copy=True)

    def blank(*shape):
        return torch.zeros(shape).to(dtype)

    for op, expected in (ReduceOp.SUM, total), (ReduceOp.AVG, total / 2):
        dist.all_reduce(values := own(), op)
        assert_holds(values, expected)
        dist.reduce(values := own(), 1, op)
        assert_holds(values, expected if rank == 1 else rows[0])
        dist.reduce_scatter_tensor(share := blank(1), own(), op)
        assert_holds(share[0], expected[rank])
        dist.reduce_scatter(share := blank(1), list(own().split(1)), op)
        assert_holds(share[0], expected[rank])

    dist.broadcast(values := own(), 1)
    assert_holds(values, rows[1])
    dist.all_gather_into_tensor(matrix := blank(2, 2), own())
    assert_holds(matrix, rows)
    dist.all_gather(list((matrix := blank(2, 2)).unbind(1)), own())
    assert_holds(matrix, rows.T)
    matrix = blank(2, 2)
    dist.gather(own(), list(matrix) if rank == 1 else None, 1)
    assert_holds(matrix, rows * rank)
    dist.scatter(values := blank(2), list(rows.to(dtype)) if rank == 1 else None, 1)
    assert_holds(values, rows[rank])
    dist.all_to_all_single(values := blank(2), own())
    assert_holds(values, rows[:, rank])
    dist.all_to_all(list((values := blank(2)).split(1)), list(own().split(1)))
    assert_holds(values, rows[:, rank])

    sending = dist.isend(own(), 1 - rank)
    dist.recv(values := blank(2), 1 - rank)
    sending.wait()
    assert_holds(values, rows[1 - rank])


@pytest.mark.parametrize("dtype", COMPLEX_TYPES + FP8_TYPES, ids=str)
def test_the_type_works_in_every_operation(run_ranks, dtype):
    run_ranks(functools.partial(every_operation, dtype), 2)


def fp8_reductions(rank):
    for dtype in FP8_TYPES:
        largest = torch.finfo(dtype).max
        # Summed in 8 bits, 16 + 1 would be 16, and the fourth column would overflow on the way.
        rows = torch.tensor(
            [
                [16, largest, -largest, largest, 2],
                [1, largest, -largest, largest, -3],
                [-16, 0, 0, -largest, 0.5],
            ]
        )
        for op, expected in [
            (ReduceOp.SUM, torch.tensor([1, largest, -largest, largest, -0.5])),
            (ReduceOp.MIN, rows.amin(0)),
            (ReduceOp.MAX, rows.amax(0)),
        ]:
            dist.all_reduce(values := rows[rank].to(dtype), op)
            assert_holds(values, expected)
        dist.all_reduce(values := rows[rank, 4:].to(dtype), ReduceOp.PRODUCT)
        assert_holds(values, torch.tensor([-3.0]))


def test_fp8_sums_are_exact_until_they_saturate(run_ranks):
    run_ranks(fp8_reductions, 3)


def premultiplied_sums(rank):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    factor = [0.5, 2.0][rank]
    for dtype in floats + FP8_TYPES + COMPLEX_TYPES:
        rows = torch.tensor([[2 + 4j, -4 + 2j], [1 - 2j, 3 + 1j]])
        rows = rows if dtype.is_complex else rows.real
        expected = 0.5 * rows[0] + 2 * rows[1]
        for op in map(dist._make_nccl_premul_sum, [factor, torch.tensor([factor])]):
            everywhere, at_root, source = (rows[rank].to(dtype, copy=True) for _ in range(3))
            share = torch.zeros(1).to(dtype)
            dist.all_reduce(everywhere, op)
            dist.reduce(at_root, 1, op)
            dist.reduce_scatter_tensor(share, source, op)
            assert_holds(everywhere, expected)
            assert_holds(at_root, expected if rank == 1 else rows[0])
            assert_holds(share[0], expected[rank])
            assert_holds(source, rows[rank])

    # The factor counts as it was at the call.
    changing, share = torch.tensor(factor), torch.zeros(1)
    op = dist._make_nccl_premul_sum(changing)
    work = dist.reduce_scatter(share, [torch.ones(1)] * 2, op, async_op=True)
    changing.zero_()
    work.wait()
    assert share.item() == 2.5


def test_each_rank_multiplies_by_its_own_factor(run_ranks):
    run_ranks(premultiplied_sums, 2)
