"""One host communicator of the C library. Callers pass dense tensors of checked sizes."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import NoReturn

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from . import _library

# The values of ncclDataType_t.
NATIVE_TYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.uint32: 3,
    torch.int64: 4,
    torch.uint64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
    torch.float8_e4m3fn: 10,
    torch.float8_e5m2: 11,
}
_SCALAR_HOST_IMMEDIATE = 1  # A value of ncclScalarResidence_t.


def new_unique_id() -> bytes:
    unique_id = _library.UniqueId()
    _library.load().call("ncclGetUniqueId", ctypes.byref(unique_id))
    return bytes(unique_id)


class _Handle:
    """An ncclComm_t, which is freed when the last call that uses it has returned.

    No variable but `Communicator._handle` may hold it, or a traceback would keep it alive.
    """

    def __init__(self, library: _library.Library) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        self._abort = library.functions["ncclCommAbort"]
        self._owner_pid = os.getpid()

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self._as_parameter_ and getpid() == self._owner_pid:
            self._abort(self._as_parameter_)


class Communicator:
    def __init__(self, unique_id: bytes, rank: int, size: int, timeout: timedelta) -> None:
        self.rank = rank
        self.size = size
        self.timeout_seconds = timeout.total_seconds()
        self._call_timeout_seconds: float | None = None
        self._timeout_lock = threading.RLock()
        self._library = _library.load()
        self._functions = self._library.functions
        self._closed_because: str | None = None
        self._handle: _Handle | None = _Handle(self._library)
        self._library.call(
            "commlibCommInitRankHost",
            ctypes.byref(self._handle._as_parameter_),
            size,
            _library.UniqueId.from_buffer_copy(unique_id),
            rank,
            self.timeout_seconds,
        )

    def close(self, reason: str) -> None:
        """Calls in progress and later ones fail with `reason`. Peers see this rank leave."""
        self._closed_because = self._closed_because or reason
        if self._handle is not None:
            # This fails only if another thread has already revoked it.
            self._functions["ncclCommRevoke"](self._handle, 0)
            self._handle = None

    def close_after(self, error: BaseException) -> None:
        """A rank that missed a call would pair its next one with the wrong call of its peers."""
        self.close(f"an earlier operation failed ({error})")

    def check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise ValueError(f"commlib: there is no rank {rank} among {self.size}")

    def set_timeout(self, timeout: timedelta) -> None:
        with self._timeout_lock:
            self.timeout_seconds = timeout.total_seconds()
            self._apply_timeout()

    @contextlib.contextmanager
    def call_timeout(self, timeout: timedelta) -> Iterator[None]:
        """Overrides the communicator's timeout in a block. After an error, `close` must follow."""
        with self._timeout_lock:
            self._call_timeout_seconds = timeout.total_seconds()
            self._apply_timeout()
        yield
        with self._timeout_lock:
            self._call_timeout_seconds = None
            self._apply_timeout()

    @contextlib.contextmanager
    def premultiplied_sum(self, factor: Tensor) -> Iterator[int]:
        """An ncclRedOp_t for the factor's data type. After an error, `close` frees it."""
        op = ctypes.c_int()
        scalar = factor.data_ptr(), NATIVE_TYPES[factor.dtype], _SCALAR_HOST_IMMEDIATE
        create = self._functions["ncclRedOpCreatePreMulSum"]
        if result := create(ctypes.byref(op), *scalar, self._handle):
            self._fail(result)
        yield op.value
        self._functions["ncclRedOpDestroy"](op, self._handle)

    def barrier(self) -> None:
        self._run("commlibBarrier")

    def all_reduce(self, tensor: Tensor, op: int) -> None:
        address = tensor.data_ptr()
        self._run("ncclAllReduce", address, address, *_extent(tensor), op)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._run("ncclBroadcast", *_buffers(tensor, tensor, tensor), root)

    def reduce(self, tensor: Tensor, op: int, root: int) -> None:
        self._run("ncclReduce", *_buffers(tensor, tensor, tensor), op, root)

    def all_gather(self, output: Tensor, source: Tensor) -> None:
        self._run("ncclAllGather", *_buffers(source, output, source))

    def reduce_scatter(self, output: Tensor, source: Tensor, op: int) -> None:
        self._run("ncclReduceScatter", *_buffers(source, output, output), op)

    def gather(self, output: Tensor | None, source: Tensor, root: int) -> None:
        self._run("ncclGather", *_buffers(source, output, source), root)

    def scatter(self, output: Tensor, source: Tensor | None, root: int) -> None:
        self._run("ncclScatter", *_buffers(source, output, output), root)

    def all_to_all(self, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        # Not ncclAlltoAll: a rank whose own parts are equal cannot know that everyone's are.
        self._run("commlibAlltoAllv", *_parts(sources), *_parts(outputs), _extent(sources[0])[1])

    def send(self, tensor: Tensor, peer: int) -> None:
        self._run("ncclSend", tensor.data_ptr(), *_extent(tensor), peer)

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._run("ncclRecv", tensor.data_ptr(), *_extent(tensor), peer)

    def _run(self, name: str, *arguments: object) -> None:
        self._check_open()
        if result := self._functions[name](*arguments, self._handle, None):
            self._fail(result)

    def _apply_timeout(self) -> None:
        seconds = self._call_timeout_seconds or self.timeout_seconds
        if self._handle is not None:
            result = self._functions["commlibCommSetTimeout"](self._handle, seconds)
            if result and self._closed_because is None:
                self._fail(result)

    def _fail(self, result: int) -> NoReturn:
        self._check_open()
        raise self._library.error(result)

    def _check_open(self) -> None:
        if self._closed_because is not None:
            raise DistBackendError(f"commlib: {self._closed_because}")


def _parts(parts: Sequence[Tensor]) -> tuple[object, object]:
    addresses = (ctypes.c_void_p * len(parts))(*[part.data_ptr() for part in parts])
    return addresses, (ctypes.c_size_t * len(parts))(*[_extent(part)[0] for part in parts])


def _buffers(source: Tensor | None, output: Tensor | None, block: Tensor) -> tuple[int | None, ...]:
    return (
        None if source is None else source.data_ptr(),
        None if output is None else output.data_ptr(),
        *_extent(block),
    )


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The count and type. Types that the library lacks travel as bytes."""
    native = NATIVE_TYPES.get(tensor.dtype)
    if native is None:
        return tensor.nbytes, NATIVE_TYPES[torch.uint8]
    return tensor.numel(), native
