"""Each function checks a collective's arguments at once, and returns the jobs that run it."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.distributed import ReduceOp

from . import _reductions
from ._communicator import Communicator
from ._tensors import (
    allocate,
    check,
    check_count,
    check_outputs,
    concatenate,
    distribute,
    overlap,
    overlaps_out_of_place,
    readable,
    writable,
    write_back,
)

Job = Callable[[], None]
"""Communicates at most once, so an interrupt cannot leave an exchange half done."""


def all_reduce(comm: Communicator, output: Tensor, source: Tensor, op: ReduceOp) -> list[Job]:
    """`source` is the output itself, or a copy that may be overwritten."""
    check(output)
    check_outputs(output)
    reduction = _reductions.choose(op, output.dtype)

    def job() -> None:
        values = readable(source)
        reduction.all_reduce(comm, values)
        write_back(output, values)

    return [job]


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> list[Job]:
    check(tensor)
    comm.check_rank(root)
    if comm.rank != root:
        check_outputs(tensor)

    def job() -> None:
        if comm.rank == root:
            comm.broadcast(readable(tensor), root)
        else:
            values = writable(tensor)
            comm.broadcast(values, root)
            write_back(tensor, values)

    return [job]


def reduce(comm: Communicator, tensor: Tensor, op: ReduceOp, root: int) -> list[Job]:
    check(tensor)
    comm.check_rank(root)
    if comm.rank == root:
        check_outputs(tensor)
    reduction = _reductions.choose(op, tensor.dtype)

    def job() -> None:
        values = readable(tensor)
        reduction.reduce(comm, values, root)
        if comm.rank == root:
            write_back(tensor, values)

    return [job]


def all_gather_tensor(comm: Communicator, output: Tensor, source: Tensor) -> list[Job]:
    check(output, source)
    check_outputs(output)
    check_count(output, comm.size * source.numel(), "the output of all_gather")

    def job() -> None:
        values = writable(output)
        comm.all_gather(values, _gather_input(source, values, comm.rank))
        write_back(output, values)

    return [job]


def all_gather_list(comm: Communicator, outputs: Sequence[Tensor], source: Tensor) -> list[Job]:
    _check_parts(comm, outputs, source)
    check_outputs(*outputs)
    check_count(outputs[comm.rank], source.numel(), "this rank's output of all_gather")

    def even_job() -> None:
        values = allocate(comm.size * source.numel(), source.dtype)
        comm.all_gather(values, readable(source))
        distribute(outputs, values)

    if _are_even(outputs):
        return [even_job]
    own = allocate(source.numel(), source.dtype)
    parts = [own if root == comm.rank else output for root, output in enumerate(outputs)]
    return [
        lambda: write_back(own, readable(source)),
        *[job for root, part in enumerate(parts) for job in broadcast(comm, part, root)],
        lambda: write_back(outputs[comm.rank], own),
    ]


def reduce_scatter_tensor(
    comm: Communicator, output: Tensor, source: Tensor, op: ReduceOp
) -> list[Job]:
    check(output, source)
    check_outputs(output)
    check_count(source, comm.size * output.numel(), "the input of reduce_scatter")
    reduction = _reductions.choose(op, output.dtype)

    def job() -> None:
        values, whole = writable(output), readable(source)
        if overlaps_out_of_place(values, whole, comm.rank):
            values = allocate(output.numel(), output.dtype)
        reduction.reduce_scatter(comm, values, whole)
        write_back(output, values)

    return [job]


def reduce_scatter_list(
    comm: Communicator, output: Tensor, sources: Sequence[Tensor], op: ReduceOp
) -> list[Job]:
    _check_parts(comm, sources, output)
    check_outputs(output)
    check_count(output, sources[comm.rank].numel(), "the output of reduce_scatter")
    reduction = _reductions.choose(op, output.dtype)

    def even_job() -> None:
        values = writable(output)
        reduction.reduce_scatter(comm, values, concatenate(sources))
        write_back(output, values)

    if _are_even(sources):
        return [even_job]
    own = allocate(output.numel(), output.dtype)
    parts = [own if root == comm.rank else source for root, source in enumerate(sources)]
    return [
        lambda: write_back(own, readable(sources[comm.rank])),
        *[job for root, part in enumerate(parts) for job in reduce(comm, part, op, root)],
        lambda: write_back(output, own),
    ]


def gather(comm: Communicator, outputs: Sequence[Tensor], source: Tensor, root: int) -> list[Job]:
    _check_root_parts(comm, outputs, source, root)
    if comm.rank == root:
        check_outputs(*outputs)

    def job() -> None:
        values = allocate(comm.size * source.numel(), source.dtype) if comm.rank == root else None
        comm.gather(values, readable(source), root)
        if values is not None:
            distribute(outputs, values)

    return [job]


def gather_tensor(comm: Communicator, output: Tensor, source: Tensor, root: int) -> list[Job]:
    if comm.rank != root:
        return gather(comm, [], source, root)
    check(output, source)
    check_outputs(output)
    check_count(output, comm.size * source.numel(), "the output of gather")

    def job() -> None:
        values = writable(output)
        comm.gather(values, _gather_input(source, values, root), root)
        write_back(output, values)

    return [job]


def scatter(comm: Communicator, output: Tensor, sources: Sequence[Tensor], root: int) -> list[Job]:
    _check_root_parts(comm, sources, output, root)
    check_outputs(output)

    def job() -> None:
        values = writable(output)
        comm.scatter(values, concatenate(sources) if comm.rank == root else None, root)
        write_back(output, values)

    return [job]


def all_to_all(
    comm: Communicator, outputs: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[Job]:
    _check_parts(comm, sources)
    _check_parts(comm, outputs, sources[0])
    check_outputs(*outputs)

    def job() -> None:
        outgoing = [readable(source) for source in sources]
        incoming = [writable(output) for output in outputs]
        # A receive must not overwrite what has yet to be sent, or another receive.
        if overlap(outgoing, *[[values] for values in incoming]):
            incoming = [allocate(output.numel(), output.dtype) for output in outputs]
        comm.all_to_all(incoming, outgoing)
        for output, values in zip(outputs, incoming, strict=True):
            write_back(output, values)

    return [job]


def coalesce(
    collective: Callable[[int, Tensor], list[Job]],
    outputs: Sequence[Sequence[Tensor]],
    sources: Sequence[Tensor],
) -> list[Job]:
    """Calls `collective` with each source and its index. No call reads another's output."""
    if len(outputs) != len(sources):
        raise ValueError(f"commlib: {len(sources)} inputs cannot have {len(outputs)} outputs")
    jobs = [job for index, source in enumerate(sources) for job in collective(index, source)]
    if len(sources) < 2 or not overlap(*[[*o, s] for o, s in zip(outputs, sources, strict=True)]):
        return jobs
    copies = [allocate(source.numel(), source.dtype) for source in sources]

    def copy_sources() -> None:
        for copy, source in zip(copies, sources, strict=True):
            write_back(copy, readable(source))

    return [copy_sources, *[job for i, copy in enumerate(copies) for job in collective(i, copy)]]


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


def _gather_input(source: Tensor, output: Tensor, rank: int) -> Tensor:
    own = readable(source)
    return concatenate([own]) if overlaps_out_of_place(own, output, rank) else own


def _are_even(parts: Sequence[Tensor]) -> bool:
    return len({part.numel() for part in parts}) == 1
