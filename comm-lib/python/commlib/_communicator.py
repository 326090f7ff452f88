"""One host communicator of the C library. Its tensors are dense, and their sizes are checked."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta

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

_Call = tuple[str, tuple[int | None, ...]]


def new_unique_id() -> bytes:
    unique_id = _library.UniqueId()
    _library.load().call("ncclGetUniqueId", ctypes.byref(unique_id))
    return bytes(unique_id)


class Communicator:
    def __init__(self, unique_id: bytes, rank: int, size: int, timeout: timedelta) -> None:
        self.rank = rank
        self.size = size
        self._library = _library.load()
        self._handle = ctypes.c_void_p()
        self._handle_lock = threading.Lock()
        self._closed_because: str | None = None
        self._library.call(
            "commlibCommInitRankHost",
            ctypes.byref(self._handle),
            size,
            _library.UniqueId.from_buffer_copy(unique_id),
            rank,
            timeout.total_seconds(),
        )

    def close(self, reason: str) -> None:
        """Frees the communicator. Calls in progress fail, and later ones give `reason`."""
        with self._handle_lock:
            if self._closed_because is None:
                self._closed_because = reason
                self._library.call("ncclCommAbort", self._handle)

    def close_after(self, error: BaseException) -> None:
        """A rank that missed a call would pair its next one with the wrong call of its peers."""
        self.close(f"an earlier operation failed ({error})")

    def check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise ValueError(f"commlib: there is no rank {rank} among {self.size}")

    @contextlib.contextmanager
    def premultiplied_sum(self, factor: Tensor) -> Iterator[int]:
        """An operation for tensors of the factor's type. After an error, `close` frees it."""
        op = ctypes.c_int()
        scalar = factor.data_ptr(), NATIVE_TYPES[factor.dtype], _SCALAR_HOST_IMMEDIATE
        with self._handle_lock:
            self._check_open()
            self._library.call("ncclRedOpCreatePreMulSum", ctypes.byref(op), *scalar, self._handle)
        yield op.value
        with self._handle_lock:
            if self._closed_because is None:
                self._library.call("ncclRedOpDestroy", op, self._handle)

    def barrier(self) -> None:
        self._run(("commlibBarrier", ()))

    def all_reduce(self, tensor: Tensor, op: int) -> None:
        address = tensor.data_ptr()
        self._run(("ncclAllReduce", (address, address, *_extent(tensor), op)))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._run(("ncclBroadcast", (*_buffers(tensor, tensor, tensor), root)))

    def reduce(self, tensor: Tensor, op: int, root: int) -> None:
        self._run(("ncclReduce", (*_buffers(tensor, tensor, tensor), op, root)))

    def all_gather(self, output: Tensor, source: Tensor) -> None:
        self._run(("ncclAllGather", _buffers(source, output, source)))

    def reduce_scatter(self, output: Tensor, source: Tensor, op: int) -> None:
        self._run(("ncclReduceScatter", (*_buffers(source, output, output), op)))

    def gather(self, output: Tensor | None, source: Tensor, root: int) -> None:
        self._run(("ncclGather", (*_buffers(source, output, source), root)))

    def scatter(self, output: Tensor, source: Tensor | None, root: int) -> None:
        self._run(("ncclScatter", (*_buffers(source, output, output), root)))

    def all_to_all(self, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        # Not ncclAlltoAll: a rank whose own parts are equal cannot know that everyone's are.
        self._run(
            *[_transfer("ncclSend", part, peer) for peer, part in enumerate(sources)],
            *[_transfer("ncclRecv", part, peer) for peer, part in enumerate(outputs)],
        )

    def send(self, parts: Sequence[Tensor], peer: int) -> None:
        self._run(*[_transfer("ncclSend", part, peer) for part in parts])

    def receive(self, tensor: Tensor, peer: int) -> None:
        self._run(_transfer("ncclRecv", tensor, peer))

    def _run(self, *calls: _Call) -> None:
        # A group separates using the handle from waiting. With only the first under the lock,
        # close() can interrupt a wait but never frees a handle that is about to be used.
        self._library.call("ncclGroupStart")
        try:
            with self._handle_lock:
                self._check_open()
                for name, arguments in calls:
                    self._library.call(name, *arguments, self._handle, None)
        finally:
            self._library.call("ncclGroupEnd")

    def _check_open(self) -> None:
        if self._closed_because is not None:
            raise DistBackendError(f"commlib: {self._closed_because}")


def _transfer(function: str, tensor: Tensor, peer: int) -> _Call:
    return function, (tensor.data_ptr(), *_extent(tensor), peer)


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
