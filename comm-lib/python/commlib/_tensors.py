"""Checks callers' tensors, and stages those whose memory the C library cannot use directly."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor


def unwrap(tensor: Tensor) -> Tensor:
    """Waits for the result of a functional collective, and returns the tensor that holds it."""
    if type(tensor) is Tensor:
        return tensor
    # The module is slow to import, and none of its tensors exists until someone has done so.
    functional = sys.modules.get("torch.distributed._functional_collectives")
    if functional and isinstance(tensor, functional.AsyncCollectiveTensor):
        tensor.trigger_wait()
        return unwrap(tensor.elem)
    return tensor


def unwrap_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [unwrap(tensor) for tensor in tensors]


def check(*tensors: Tensor) -> None:
    """The tensors of one call must be plain CPU tensors of one type."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise ValueError(f"commlib supports only CPU tensors, not one on {tensor.device}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise ValueError("commlib does not support sparse, nested or quantized tensors")
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"commlib: one call mixes {tensors[0].dtype} and {tensor.dtype}")
        if not _has_memory(tensor):
            raise ValueError(
                f"commlib: this {type(tensor).__name__} has no memory of its own. If it wraps "
                "another tensor, pass that one"
            )


def check_outputs(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not tensor.is_contiguous() and _overlaps_itself(tensor):
            raise ValueError("commlib cannot write to a tensor whose elements share memory")


def check_count(tensor: Tensor, count: int, role: str) -> None:
    if tensor.numel() != count:
        raise ValueError(f"commlib: {role} needs {count} elements, but has {tensor.numel()}")


def readable(tensor: Tensor) -> Tensor:
    """The tensor's values in dense memory: its own if possible."""
    if _is_dense(tensor):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def writable(tensor: Tensor) -> Tensor:
    """Dense memory for the tensor's next values, to be passed to `write_back`."""
    return tensor if _is_dense(tensor) else allocate(tensor.numel(), tensor.dtype)


def write_back(tensor: Tensor, values: Tensor) -> None:
    if values is not tensor:
        # Worker threads do not inherit the caller's mode, and this one may write to any tensor.
        with torch.inference_mode():
            tensor.copy_(values.view(tensor.shape))


def allocate(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device="cpu")


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([readable(part).detach().view(-1) for part in parts])


def distribute(parts: Sequence[Tensor], values: Tensor) -> None:
    """The inverse of `concatenate`."""
    pieces = values.split_with_sizes([part.numel() for part in parts])
    for part, piece in zip(parts, pieces, strict=True):
        write_back(part, piece)


def overlap(*sets: Sequence[Tensor]) -> bool:
    """Whether tensors of different sets may share memory."""
    spans = [(*_span(t), index) for index, tensors in enumerate(sets) for t in tensors if t.numel()]
    reaching: list[tuple[int, int]] = []
    for start, end, index in sorted(spans):
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        if any(other != index for _, other in reaching):
            return True
        reaching.append((end, index))
    return False


def overlaps_out_of_place(part: Tensor, whole: Tensor, index: int) -> bool:
    """Whether `part` overlaps `whole` without being its block `index`, as in-place calls need."""
    offset = part.data_ptr() - whole.data_ptr()
    return -part.nbytes < offset < whole.nbytes and offset != index * part.nbytes


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _overlaps_itself(tensor: Tensor) -> bool:
    steps = sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    last, is_interleaved = 0, False
    for step, size in steps:
        is_interleaved |= step <= last
        last += (size - 1) * step
    if not is_interleaved or last + 1 < tensor.numel():
        return is_interleaved
    # Dimensions may interleave without overlapping, so count the distinct offsets.
    offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for step, size in steps:
        offsets = (offsets[:, None] + step * torch.arange(size, device="cpu")).flatten()
    return bool(offsets.unique().numel() < tensor.numel())


def _has_memory(tensor: Tensor) -> bool:
    """False for wrappers such as DTensor, and for a tensor whose storage has been freed."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        return False
    # A view adds its offset even to a null address.
    return address not in (0, tensor.storage_offset() * tensor.itemsize) or not tensor.numel()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
