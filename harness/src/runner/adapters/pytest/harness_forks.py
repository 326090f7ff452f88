"""A fork server for `multiprocessing`'s spawn. It imports slow modules once, and each process that
a test spawns is a fork of it. The fork is handed to the worker as its own child, with the worker's
environment, and ends as a new Python would, so `multiprocessing` cannot tell."""

from __future__ import annotations

import atexit
import ctypes
import gc
import importlib
import itertools
import multiprocessing.util
import os
import resource
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

# A fork needs its descriptors under the worker's numbers, so the server keeps these free.
RESERVED_BELOW = 512
MAX_DESCRIPTORS = 200
SET_CHILD_SUBREAPER = 36
CUDA_NOT_INITIALIZED = 3
# Prefixes of the variables that the loader, Python and torch's libraries read only once.
READ_AT_START = (
    "LD_",
    "PYTHON",
    "PYTORCH_",
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_CPP_",
    "OMP_",
    "MKL_",
)


class Readiness(NamedTuple):
    descriptors: set[int]
    # The environment before and after the imports, and the variables that they asked for.
    before: dict[str, str]
    after: dict[str, str]
    read: set[str]

    def suits_this_environment(self) -> bool:
        once = (name for name in {*self.before, *os.environ} if name.startswith(READ_AT_START))
        return all(
            os.environ.get(name) in (self.before.get(name), self.after.get(name))
            for name in self.read.union(once)
        )


class Request(NamedTuple):
    """The code to run, and what a new process would inherit."""

    code: str
    descriptors: list[int]
    environment: dict[bytes, bytes]
    cwd: str
    umask: int
    cores: set[int]
    limits: dict[int, tuple[int, int]]


def real_environment() -> dict[bytes, bytes]:
    """`os.environ` lacks what C code or `os.putenv` has set."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    texts = itertools.takewhile(bool, (entries[index] for index in itertools.count()))
    return dict(text.split(b"=", 1) for text in texts if b"=" in text[1:])


def request_for(code: str, descriptors: list[int]) -> Request:
    umask = os.umask(0o077)
    os.umask(umask)
    kinds = (kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_"))
    limits = {kind: resource.getrlimit(kind) for kind in kinds}
    cores = os.sched_getaffinity(0)
    return Request(code, descriptors, real_environment(), os.getcwd(), umask, cores, limits)


class Client:
    """The worker's side."""

    def __init__(self, modules: Sequence[str]) -> None:
        self.socket, server_end = socket.socketpair()
        self.socket.settimeout(None)
        self.connection = Connection(os.dup(self.socket.fileno()))
        util: Any = multiprocessing.util
        command = [sys.executable, *util._args_from_interpreter_flags(), "-m", __name__]
        with server_end:
            self.server = subprocess.Popen(
                [*command, str(server_end.fileno()), *modules], pass_fds=[server_end.fileno()]
            )
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.ready: Readiness | None = None
        self.real_spawn, util.spawnv_passfds = util.spawnv_passfds, self.spawn
        atexit.register(self.close)

    def wait_until_ready(self) -> str | None:
        """Returns an error message if the server cannot become ready."""
        try:
            answer = self.connection.recv()
        except EOFError:
            return f"the fork server ended with {self.server.wait()} while it imported"
        if isinstance(answer, str):
            return answer
        self.ready = Readiness(*answer)
        return None

    def close(self) -> None:
        if os.getpid() == self.pid:
            self.server.kill()
            self.server.wait()

    def spawn(self, path: str | bytes, argv: Sequence[str], passed: Sequence[int]) -> int:
        descriptors = sorted({0, 1, 2, *passed})
        can_fork = (
            os.getpid() == self.pid
            and argv[-1] == "--multiprocessing-fork"
            and os.fsdecode(path) == sys.executable
            and self.ready is not None
            and self.ready.descriptors.issuperset(descriptors)
            and len(descriptors) <= MAX_DESCRIPTORS
            and self.ready.suits_this_environment()
            and self.server.poll() is None
        )
        if not can_fork:
            return int(self.real_spawn(path, argv, passed))
        request = tuple(request_for(argv[-2], descriptors))
        # The server orphans the fork, and the worker adopts it as a temporary subreaper.
        set_option = ctypes.CDLL(None).prctl
        with self.lock:
            set_option(SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
            try:
                socket.send_fds(self.socket, [b"."], descriptors)
                self.connection.send(request)
                return int(self.connection.recv())
            finally:
                set_option(SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != CUDA_NOT_INITIALIZED)


def import_all(modules: Sequence[str]) -> str | None:
    """Returns an error message if forks would not work."""
    # Otherwise PyTorch starts CUDA to learn whether there is a GPU.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception:
            return f"`fork_server` names {module}, whose import failed:\n{traceback.format_exc()}"
        if has_started_cuda():
            return f"`fork_server` names {module}, which starts CUDA, and no fork could use that"
    # Otherwise each fork would copy all the modules' pages as it collects garbage.
    gc.freeze()
    return None


@contextmanager
def recording_reads() -> Iterator[set[str]]:
    read: set[str] = set()
    mapping: Any = type(os.environ)
    look_up = mapping.__getitem__

    def note(self: object, name: str) -> object:
        read.add(os.fsdecode(name))
        return look_up(self, name)

    mapping.__getitem__ = note
    yield read
    mapping.__getitem__ = look_up


def reserve_descriptors() -> set[int]:
    reserved = set()
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) < RESERVED_BELOW:
        reserved.add(descriptor)
    os.close(descriptor)
    return reserved


def fork_an_orphan() -> int:
    """Returns the orphan's pid, or 0 in the orphan. Both wait until its parent has exited."""
    (pid_out, pid_in), (go_out, go_in) = os.pipe(), os.pipe()
    parent = os.fork()
    if parent == 0 and (pid := os.fork()):
        os.write(pid_in, str(pid).encode())
        os._exit(0)
    os.close(pid_in)
    if parent:
        os.waitpid(parent, 0)
    os.close(go_in)
    message = os.read(pid_out if parent else go_out, 32)
    os.close(pid_out)
    os.close(go_out)
    return int(message) if parent else 0


def apply_request(request: Request, received: Sequence[int], reserved: set[int]) -> None:
    for wanted, descriptor in zip(request.descriptors, received, strict=True):
        os.dup2(descriptor, wanted)
    for descriptor in reserved.union(received).difference(request.descriptors):
        os.close(descriptor)
    os.environb.clear()
    os.environb.update(request.environment)
    os.chdir(request.cwd)
    os.umask(request.umask)
    os.sched_setaffinity(0, request.cores)
    for kind, limit in request.limits.items():
        if limit != resource.getrlimit(kind):
            resource.setrlimit(kind, limit)
    sys.argv[:] = ["-c", "--multiprocessing-fork"]
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def serve(descriptor: int, modules: Sequence[str]) -> str:
    """Returns only in a fork, with the code that it is to run."""
    reserved = reserve_descriptors()
    with socket.socket(fileno=os.dup(descriptor)) as worker:
        os.dup2(min(reserved), descriptor)
        reserved.add(descriptor)
        with Connection(os.dup(worker.fileno())) as connection:
            before = dict(os.environ)
            with recording_reads() as read:
                error = import_all(modules)
            connection.send(error or (reserved | {0, 1, 2}, before, dict(os.environ), read))
            while received := socket.recv_fds(worker, 1, MAX_DESCRIPTORS)[1]:
                request = Request(*connection.recv())
                sys.stdout.flush()
                if (pid := fork_an_orphan()) == 0:
                    apply_request(request, received, reserved)
                    return request.code
                connection.send(pid)
                for passed in received:
                    os.close(passed)
    os._exit(0)


if __name__ == "__main__":
    exec(serve(int(sys.argv[1]), sys.argv[2:]), {"__name__": "__main__"})
