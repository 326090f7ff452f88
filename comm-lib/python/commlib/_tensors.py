"""Checks callers' tensors, and stages those whose memory the C library cannot use directly."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check(*tensors: Tensor) -> None:
    """The tensors of one call must be plain CPU tensors of one type."""
    for tensor in tensors:
        if not tensor.is_cpu:
            raise ValueError(f"commlib supports only CPU tensors, not one on {tensor.device}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise ValueError("commlib does not support sparse, nested or quantized tensors")
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"commlib: one call mixes {tensors[0].dtype} and {tensor.dtype}")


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
    return tensor if _is_dense(tensor) else blank(tensor.numel(), tensor.dtype)


def write_back(tensor: Tensor, values: Tensor) -> None:
    if values is not tensor:
        # Worker threads do not inherit the caller's mode, and this one may write to any tensor.
        with torch.inference_mode():
            tensor.copy_(values.view(tensor.shape))


def blank(count: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(count, dtype=dtype, device="cpu")


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([readable(part).detach().view(-1) for part in parts])


def distribute(parts: Sequence[Tensor], values: Tensor) -> None:
    """The inverse of `concatenate`."""
    pieces = values.split_with_sizes([part.numel() for part in parts])
    for part, piece in zip(parts, pieces, strict=True):
        write_back(part, piece)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
