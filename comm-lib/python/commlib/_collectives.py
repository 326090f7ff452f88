"""Each function checks a collective's arguments at once, and returns the job that runs it."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.distributed import ReduceOp

from . import _reductions
from ._communicator import Communicator
from ._tensors import (
    blank,
    check,
    check_count,
    concatenate,
    distribute,
    readable,
    writable,
    write_back,
)

Job = Callable[[], None]


def all_reduce(comm: Communicator, tensor: Tensor, op: ReduceOp) -> Job:
    check(tensor)
    reduction = _reductions.choose(op, tensor.dtype)

    def job() -> None:
        values = readable(tensor)
        reduction.all_reduce(comm, values)
        write_back(tensor, values)

    return job


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> Job:
    check(tensor)
    comm.check_rank(root)

    def job() -> None:
        if comm.rank == root:
            comm.broadcast(readable(tensor), root)
        else:
            values = writable(tensor)
            comm.broadcast(values, root)
            write_back(tensor, values)

    return job


def reduce(comm: Communicator, tensor: Tensor, op: ReduceOp, root: int) -> Job:
    check(tensor)
    comm.check_rank(root)
    reduction = _reductions.choose(op, tensor.dtype)

    def job() -> None:
        values = readable(tensor)
        reduction.reduce(comm, values, root)
        if comm.rank == root:
            write_back(tensor, values)

    return job


def all_gather_tensor(comm: Communicator, output: Tensor, source: Tensor) -> Job:
    check(output, source)
    check_count(output, comm.size * source.numel(), "the output of all_gather")

    def job() -> None:
        values = writable(output)
        comm.all_gather(values, readable(source))
        write_back(output, values)

    return job


def all_gather_list(comm: Communicator, outputs: Sequence[Tensor], source: Tensor) -> Job:
    _check_parts(comm, outputs, source)
    check_count(outputs[comm.rank], source.numel(), "this rank's output of all_gather")

    def even_job() -> None:
        values = blank(comm.size * source.numel(), source.dtype)
        comm.all_gather(values, readable(source))
        distribute(outputs, values)

    def uneven_job() -> None:
        write_back(outputs[comm.rank], concatenate([source]))
        for root, output in enumerate(outputs):
            broadcast(comm, output, root)()

    return even_job if _are_even(outputs) else uneven_job


def reduce_scatter_tensor(comm: Communicator, output: Tensor, source: Tensor, op: ReduceOp) -> Job:
    check(output, source)
    check_count(source, comm.size * output.numel(), "the input of reduce_scatter")
    reduction = _reductions.choose(op, output.dtype)

    def job() -> None:
        values = writable(output)
        reduction.reduce_scatter(comm, values, readable(source))
        write_back(output, values)

    return job


def reduce_scatter_list(
    comm: Communicator, output: Tensor, sources: Sequence[Tensor], op: ReduceOp
) -> Job:
    _check_parts(comm, sources, output)
    check_count(output, sources[comm.rank].numel(), "the output of reduce_scatter")
    reduction = _reductions.choose(op, output.dtype)

    def even_job() -> None:
        values = writable(output)
        reduction.reduce_scatter(comm, values, concatenate(sources))
        write_back(output, values)

    def uneven_job() -> None:
        own = concatenate([sources[comm.rank]])
        for root, source in enumerate(sources):
            reduction.reduce(comm, own if root == comm.rank else readable(source), root)
        write_back(output, own)

    return even_job if _are_even(sources) else uneven_job


def gather(comm: Communicator, outputs: Sequence[Tensor], source: Tensor, root: int) -> Job:
    _check_root_parts(comm, outputs, source, root)

    def job() -> None:
        values = blank(comm.size * source.numel(), source.dtype) if comm.rank == root else None
        comm.gather(values, readable(source), root)
        if values is not None:
            distribute(outputs, values)

    return job


def scatter(comm: Communicator, output: Tensor, sources: Sequence[Tensor], root: int) -> Job:
    _check_root_parts(comm, sources, output, root)

    def job() -> None:
        values = writable(output)
        comm.scatter(values, concatenate(sources) if comm.rank == root else None, root)
        write_back(output, values)

    return job


def all_to_all(comm: Communicator, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> Job:
    _check_parts(comm, sources)
    _check_parts(comm, outputs, sources[0])

    def job() -> None:
        # A receive must not overwrite what has yet to be sent.
        overwritten = {_storage(output) for output in outputs}
        outgoing = [
            concatenate([s]) if _storage(s) in overwritten else readable(s) for s in sources
        ]
        incoming = [writable(output) for output in outputs]
        comm.all_to_all(incoming, outgoing)
        for output, values in zip(outputs, incoming, strict=True):
            write_back(output, values)

    return job


def split_rows(comm: Communicator, tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """The parts of a tensor of all_to_all_single. Without sizes they are equal."""
    check(tensor)
    if tensor.dim() == 0:
        raise ValueError("commlib: all_to_all_single cannot split a tensor without dimensions")
    rows = tensor.size(0)
    sizes = list(sizes) or [rows // comm.size] * comm.size
    if len(sizes) != comm.size or sum(sizes) != rows or min(sizes) < 0:
        raise ValueError(f"commlib: cannot split {rows} rows as {sizes} among {comm.size} ranks")
    return tensor.detach().split_with_sizes(sizes)


def _check_parts(comm: Communicator, parts: Sequence[Tensor], *others: Tensor) -> None:
    if len(parts) != comm.size:
        raise ValueError(f"commlib: {comm.size} ranks need {comm.size} tensors, not {len(parts)}")
    check(*parts, *others)


def _check_root_parts(comm: Communicator, parts: Sequence[Tensor], own: Tensor, root: int) -> None:
    check(own)
    comm.check_rank(root)
    if comm.rank == root:
        _check_parts(comm, parts, own)
        for part in parts:
            check_count(part, own.numel(), "each tensor in the root's list")


def _are_even(parts: Sequence[Tensor]) -> bool:
    return len({part.numel() for part in parts}) == 1


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
