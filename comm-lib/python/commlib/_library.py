"""Finds and loads comm-lib's libnccl.so, and declares the functions we call."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_void_p
from pathlib import Path

from torch.distributed import DistBackendError

UNIQUE_ID_BYTES = 128

# Values of ncclResult_t.
_REMOTE_ERROR = 6
_TIMEOUT = 8

_PACKAGE = Path(__file__).resolve().parent
_DEFAULT_PATHS = [_PACKAGE / "libnccl.so", _PACKAGE / "../../../target/release/libnccl.so"]
_ADVICE = "Build it with `cargo build --release`, and set COMMLIB_LIBRARY to its path."


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * UNIQUE_ID_BYTES),)


class PeerLostError(DistBackendError):
    """A rank that the call needed has died or left."""


_BUFFERS = [c_void_p, c_void_p, c_size_t, c_int]
_PARTS = [POINTER(c_void_p), POINTER(c_size_t)]
_COMM_AND_STREAM = [c_void_p, c_void_p]

# No ncclGroupStart: after an interrupt before ncclGroupEnd, the thread's calls would only queue.
_FUNCTIONS: dict[str, list[type]] = {
    "ncclGetUniqueId": [POINTER(UniqueId)],
    "ncclGetLastError": [c_void_p],
    "commlibCommInitRankHost": [POINTER(c_void_p), c_int, UniqueId, c_int, c_double],
    "commlibCommSetTimeout": [c_void_p, c_double],
    "ncclCommRevoke": [c_void_p, c_int],
    "ncclCommAbort": [c_void_p],
    "ncclAllReduce": [*_BUFFERS, c_int, *_COMM_AND_STREAM],
    "ncclBroadcast": [*_BUFFERS, c_int, *_COMM_AND_STREAM],
    "ncclReduce": [*_BUFFERS, c_int, c_int, *_COMM_AND_STREAM],
    "ncclAllGather": [*_BUFFERS, *_COMM_AND_STREAM],
    "ncclReduceScatter": [*_BUFFERS, c_int, *_COMM_AND_STREAM],
    "ncclGather": [*_BUFFERS, c_int, *_COMM_AND_STREAM],
    "ncclScatter": [*_BUFFERS, c_int, *_COMM_AND_STREAM],
    "commlibAlltoAllv": [*_PARTS, *_PARTS, c_int, *_COMM_AND_STREAM],
    "ncclSend": [c_void_p, c_size_t, c_int, c_int, *_COMM_AND_STREAM],
    "ncclRecv": [c_void_p, c_size_t, c_int, c_int, *_COMM_AND_STREAM],
    "ncclRedOpCreatePreMulSum": [POINTER(c_int), c_void_p, c_int, c_int, c_void_p],
    "ncclRedOpDestroy": [c_int, c_void_p],
    "commlibBarrier": [*_COMM_AND_STREAM],
}


class Library:
    def __init__(self, path: Path) -> None:
        # RTLD_LOCAL keeps our symbols apart from those of the NCCL in torch's wheel.
        library = ctypes.CDLL(str(path), mode=os.RTLD_LOCAL)
        self.functions = {name: library[name] for name in _FUNCTIONS}
        for name, argument_types in _FUNCTIONS.items():
            self.functions[name].argtypes = argument_types
        self.functions["ncclGetLastError"].restype = c_char_p

    def call(self, name: str, *arguments: object) -> None:
        if result := self.functions[name](*arguments):
            raise self.error(result)

    def error(self, result: int) -> DistBackendError:
        """The exception for this thread's last call."""
        message = self.functions["ncclGetLastError"](None).decode(errors="replace")
        if result == _TIMEOUT:
            message = f"the timeout passed: {message}"
        kind = PeerLostError if result == _REMOTE_ERROR else DistBackendError
        return kind(f"commlib: {message}")


@functools.cache
def load() -> Library:
    path = _find()
    try:
        return Library(path)
    except (OSError, AttributeError) as error:
        message = f"commlib: {path} is not a usable build of comm-lib ({error}). {_ADVICE}"
        raise DistBackendError(message) from error


def _find() -> Path:
    chosen = os.environ.get("COMMLIB_LIBRARY")
    candidates = [path.resolve() for path in ([Path(chosen)] if chosen else _DEFAULT_PATHS)]
    for path in candidates:
        if path.is_file():
            return path
    places = " or ".join(map(str, candidates))
    raise DistBackendError(f"commlib: found no libnccl.so at {places}. {_ADVICE}")
