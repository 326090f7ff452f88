"""The object that `ProcessGroup._get_backend` returns for the CPU device."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

BACKEND_NAME = "commlib"


class Backend:
    """Forwards calls to the group. torch 2.11's own Backend cannot be subclassed in Python."""

    supports_coalescing = False
    supports_shrinking = False
    supports_splitting = False
    supports_time_estimate = False

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def supports_tensor_alloc(self, _device: object) -> bool:
        return False

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    if not hasattr(dist, "set_timeout") and dist.is_gloo_available():
        # In these versions, _set_pg_timeout ignores a back end that is not Gloo's.
        @property  # type: ignore[misc]
        def __class__(self) -> type:
            return dist.ProcessGroupGloo


class _Placeholder(c10d.Backend):
    def getBackendName(self) -> str:
        return BACKEND_NAME


def register_placeholder(group: dist.ProcessGroup, rank: int, size: int) -> None:
    """Newer versions of torch expect a group that names a device to have a C++ back end for it."""
    try:
        placeholder = _Placeholder(rank, size)
    except TypeError:  # Older ones have no constructor, and no such expectation.
        return
    kind = dist.ProcessGroup.BackendType.CUSTOM
    group._register_backend(torch.device("cpu"), kind, placeholder)
    group._set_default_backend(kind)
