"""Maps torch's reductions, on dense tensors of any type, to those of the C library."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ._communicator import NATIVE_TYPES, Communicator
from ._tensors import allocate, check, write_back

# Asking an operation for its name is slow.
_OP_NAMES = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}

# The values of ncclRedOp_t.
_NATIVE_OPS = {"SUM": 0, "PRODUCT": 1, "MAX": 2, "MIN": 3, "AVG": 4}
_BITWISE_OPS = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_LOGICAL_OPS = {"SUM": "MAX", "BOR": "MAX", "PRODUCT": "MIN", "BAND": "MIN"}
_WIDER_TYPES = {torch.bool: torch.uint8, torch.int16: torch.int32, torch.uint16: torch.int32}


class Reduction(Protocol):
    def all_reduce(self, comm: Communicator, tensor: Tensor) -> None: ...

    def reduce(self, comm: Communicator, tensor: Tensor, root: int) -> None: ...

    def reduce_scatter(self, comm: Communicator, output: Tensor, source: Tensor) -> None: ...


def choose(op: ReduceOp, dtype: torch.dtype) -> Reduction:
    # PREMUL_SUM's factor is visible only in the state that pickle uses.
    kind, factor = cast(tuple[int, float | Tensor | None], op.__getstate__())
    if factor is None:
        return _by_name(_OP_NAMES[int(kind)], dtype)
    return _premultiplied(factor, dtype)


def _premultiplied(factor: float | Tensor, dtype: torch.dtype) -> Reduction:
    real = dtype.to_real()
    if not real.is_floating_point or real not in NATIVE_TYPES:
        raise ValueError(f"commlib does not support ReduceOp.PREMUL_SUM on {dtype}")
    if isinstance(factor, Tensor):
        check(factor)
        if factor.is_complex():
            raise ValueError("commlib: the factor of ReduceOp.PREMUL_SUM must be real")
        factor = factor.item()
    return _Premultiplied(torch.tensor(factor, dtype=torch.float64, device="cpu").to(real))


@functools.cache
def _by_name(op: str, dtype: torch.dtype) -> Reduction:
    if dtype == torch.bool:
        op = _LOGICAL_OPS.get(op, op)
    if op in _BITWISE_OPS and not dtype.is_floating_point and not dtype.is_complex:
        return _Gathered(_BITWISE_OPS[op])
    if op in _NATIVE_OPS and dtype in NATIVE_TYPES:
        return _Native(_NATIVE_OPS[op])
    if op in _NATIVE_OPS and dtype in _WIDER_TYPES and (op, dtype) != ("AVG", torch.bool):
        return _Widened(_NATIVE_OPS[op], _WIDER_TYPES[dtype])
    if op in ("SUM", "AVG") and dtype.is_complex:
        return _Native(_NATIVE_OPS[op])
    raise ValueError(f"commlib does not support ReduceOp.{op} on {dtype}")


@dataclass(frozen=True)
class _Native:
    op: int

    def all_reduce(self, comm: Communicator, tensor: Tensor) -> None:
        comm.all_reduce(_real(tensor), self.op)

    def reduce(self, comm: Communicator, tensor: Tensor, root: int) -> None:
        comm.reduce(_real(tensor), self.op, root)

    def reduce_scatter(self, comm: Communicator, output: Tensor, source: Tensor) -> None:
        comm.reduce_scatter(_real(output), _real(source), self.op)


@dataclass(frozen=True)
class _Premultiplied:
    factor: Tensor

    def all_reduce(self, comm: Communicator, tensor: Tensor) -> None:
        with comm.premultiplied_sum(self.factor) as op:
            _Native(op).all_reduce(comm, tensor)

    def reduce(self, comm: Communicator, tensor: Tensor, root: int) -> None:
        with comm.premultiplied_sum(self.factor) as op:
            _Native(op).reduce(comm, tensor, root)

    def reduce_scatter(self, comm: Communicator, output: Tensor, source: Tensor) -> None:
        with comm.premultiplied_sum(self.factor) as op:
            _Native(op).reduce_scatter(comm, output, source)


@dataclass(frozen=True)
class _Widened:
    op: int
    dtype: torch.dtype

    def all_reduce(self, comm: Communicator, tensor: Tensor) -> None:
        wide = tensor.to(self.dtype)
        comm.all_reduce(wide, self.op)
        write_back(tensor, wide)

    def reduce(self, comm: Communicator, tensor: Tensor, root: int) -> None:
        wide = tensor.to(self.dtype)
        comm.reduce(wide, self.op, root)
        if comm.rank == root:
            write_back(tensor, wide)

    def reduce_scatter(self, comm: Communicator, output: Tensor, source: Tensor) -> None:
        wide = allocate(output.numel(), self.dtype)
        comm.reduce_scatter(wide, source.to(self.dtype), self.op)
        write_back(output, wide)


@dataclass(frozen=True)
class _Gathered:
    """Gathers every rank's values and combines them locally."""

    combine: Callable[[Tensor, Tensor], Tensor]

    def all_reduce(self, comm: Communicator, tensor: Tensor) -> None:
        rows = _row_for_each_rank(comm, tensor)
        comm.all_gather(rows, tensor)
        self._fold(tensor, rows)

    def reduce(self, comm: Communicator, tensor: Tensor, root: int) -> None:
        rows = _row_for_each_rank(comm, tensor) if comm.rank == root else None
        comm.gather(rows, tensor, root)
        if rows is not None:
            self._fold(tensor, rows)

    def reduce_scatter(self, comm: Communicator, output: Tensor, source: Tensor) -> None:
        rows = _row_for_each_rank(comm, output)
        comm.all_to_all(rows.unbind(), source.view(rows.shape).unbind())
        self._fold(output, rows)

    def _fold(self, output: Tensor, rows: Tensor) -> None:
        write_back(output, functools.reduce(self.combine, rows.unbind()))


def _row_for_each_rank(comm: Communicator, row: Tensor) -> Tensor:
    return allocate(comm.size * row.numel(), row.dtype).view(comm.size, row.numel())


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor
