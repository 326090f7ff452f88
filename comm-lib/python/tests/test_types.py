"""Element types that need more than their bytes moved."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

COMPLEX_TYPES = [torch.complex32, torch.complex64, torch.complex128]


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


@pytest.mark.parametrize("dtype", COMPLEX_TYPES, ids=str)
def test_the_type_works_in_every_operation(run_ranks, dtype):
    run_ranks(functools.partial(every_operation, dtype), 2)
