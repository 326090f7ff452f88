"""Runs a group's collectives one at a time, in program order."""

import contextlib
import heapq
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from queue import Empty, SimpleQueue

import torch
from torch.distributed import DistBackendError

from . import _callbacks
from ._callbacks import Callback, registry
from ._collectives import Job
from ._communicator import Communicator
from ._completion import Completion, Position
from ._threads import Pool

_SUCCEEDED = Completion((-1,))
_SUCCEEDED.finish()

# Ranks compare overtaker counts in an all_reduce of a size that no program is likely to use.
_MARKER_PAIRS = 37
_MAX = 2  # A value of ncclRedOp_t.
_OUT_OF_ORDER = (
    "a callback started a collective after later ones had been called, and not at the "
    "same point on every rank. Wait for its future before the group's next collective"
)


@dataclass(eq=False)
class _Task:
    completion: Completion
    run: Callable[[], BaseException | None]
    thread: int
    # A collective's position in program order, and the callback that started it.
    origin: Position | None = None
    started_by: Callback | None = None
    is_flush: bool = False


class Scheduler:
    def __init__(self, comm: Communicator, pool: Pool) -> None:
        self.sequence_number = 0
        self._comm = comm
        self._pool = pool
        self._queue: list[tuple[Position, int, _Task]] = []
        self._from_message_callbacks: set[_Task] = set()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        # Held while a collective runs. A signal handler may call another one meanwhile.
        self._run_lock = threading.RLock()
        self._is_running = False
        self._closed = False
        self._held_by: Callback | None = None
        self._held_since = 0.0
        pool.run(self._serve)

    def start(self, jobs: Sequence[Job], timeout: timedelta | None, is_async: bool) -> Completion:
        self.sequence_number += 1
        # An interrupt between two calls of the library would leave the ranks out of step.
        is_one_call = len(jobs) == 1 and timeout is None
        if is_one_call and not (is_async or self._queue or registry.unfinished):
            try:
                with self._run_lock:
                    jobs[0]()
            except (RuntimeError, MemoryError) as error:
                self._comm.close_after(error)
                return _finished(error)
            return _SUCCEEDED
        if self._run_lock._is_owned():  # type: ignore[attr-defined]
            # This is a signal handler, and the worker cannot run until it returns.
            return _finished(self._run(jobs, timeout, None))
        return self._enqueue(jobs, timeout)

    def start_callback(self, callback: Callback) -> None:
        """Queues the callback with the collectives, so that waiting callbacks need no threads."""
        start = Completion(callback.position)
        self._push(_Task(start, lambda: self._pool.run(callback.run), callback.thread))

    def is_idle(self) -> bool:
        """Whether a callback that is attached now would start at once."""
        is_held = any(callback.is_ordered for callback in list(registry.unfinished))
        return not (is_held or self._queue or self._is_running)

    def flush(self) -> None:
        """Waits for the collectives called so far, and HOLD_SECONDS for each callback."""
        reached = Completion(_callbacks.last_position())
        self._push(_Task(reached, lambda: None, threading.get_ident(), is_flush=True))
        _callbacks.wait(reached)

    def close(self) -> None:
        """Call this after closing the communicator. Queued collectives then fail at once."""
        self._closed = True
        self._wake()

    def _enqueue(self, jobs: Sequence[Job], timeout: timedelta | None) -> Completion:
        callback = _callbacks.running.callback
        origin = _callbacks.next_position()
        # Later collectives have not waited for a message's callback, so its collective goes last.
        goes_last = callback is not None and not callback.is_ordered
        task = _Task(
            Completion(_callbacks.last_position() if goes_last else origin),
            lambda: self._run(jobs, timeout, callback),
            callback.thread if callback else threading.get_ident(),
            origin,
            callback,
        )
        if goes_last:
            with registry.lock:
                self._from_message_callbacks.add(task)
        self._push(task)
        return task.completion

    def _push(self, task: _Task) -> None:
        try:
            heapq.heappush(self._queue, (task.completion.position, id(task), task))
        finally:
            # Not self._wake(): an interrupt could be raised on entering it, before the put.
            self._wakeups.put(None)
        if self._closed:
            self._serve()

    def _wake(self) -> None:
        self._wakeups.put(None)

    def _serve(self) -> None:
        while self._queue or not self._closed:
            seconds = self._run_next() if self._queue else math.inf
            if seconds > 0 and not self._closed:
                with contextlib.suppress(Empty):
                    self._wakeups.get(timeout=min(seconds, 3600))

    def _run_next(self) -> float:
        """Runs the next task, or returns how many more seconds a callback may block it."""
        with self._run_lock:
            with registry.lock:
                if not self._queue:
                    return 0
                position, _, task = self._queue[0]
                earlier = [other for other in _callbacks.before(position) if other.is_ordered]
                if earlier and (seconds := self._hold(task, earlier)) > 0:
                    registry.watchers.add(self._wake)
                    return seconds
                if (first := heapq.heappop(self._queue))[2] is not task:
                    heapq.heappush(self._queue, first)  # Another thread has just pushed it.
                    return 0
                self._is_running, self._held_by = True, None
                self._overtake(task, earlier)
            error = task.run()
            self._is_running = False
        task.completion.finish(error)
        return 0

    def _overtake(self, task: _Task, earlier: Sequence[Callback]) -> None:
        self._from_message_callbacks.discard(task)
        for callback in earlier:
            callback.overtakers.setdefault(self, 0)
        if task.origin is not None:
            # A callback that has returned still counts while its collectives are queued.
            returned = [queued.started_by for queued in self._from_message_callbacks]
            for passed in {*registry.unfinished.copy(), *returned}:
                if passed and passed.precedes(task.origin):
                    passed.overtakers[self] += 1

    def _hold(self, task: _Task, earlier: Sequence[Callback]) -> float:
        now = time.monotonic()
        timeout = max(_callbacks.HOLD_SECONDS, 0 if task.is_flush else self._comm.timeout_seconds)

        def deadline(callback: Callback, since: float) -> float:
            return callback.holds_until(self, task.thread, since, timeout)

        holders = [callback for callback in earlier if deadline(callback, now) > now]
        if self._closed or not holders:
            return 0
        # The timeout restarts for each callback, so a long series of them does not exceed it.
        if holders[0] is not self._held_by:
            self._held_by, self._held_since = holders[0], now
        return max(deadline(callback, self._held_since) for callback in holders) - now

    def _run(
        self, jobs: Sequence[Job], timeout: timedelta | None, callback: Callback | None
    ) -> BaseException | None:
        try:
            with self._comm.call_timeout(timeout) if timeout else contextlib.nullcontext():
                if callback and callback.overtakers[self]:
                    self._check_overtakers(callback.overtakers[self])
                for job in jobs:
                    job()
        except BaseException as error:
            self._comm.close_after(error)
            return error
        return None

    def _check_overtakers(self, overtakers: int) -> None:
        """Fails unless the collective about to run was overtaken equally often on every rank."""
        marker = [overtakers, 2**62 - overtakers] * _MARKER_PAIRS
        largest = torch.tensor(marker, dtype=torch.uint64, device="cpu")
        try:
            self._comm.all_reduce(largest, _MAX)
        except DistBackendError as error:
            message = f"{error}. If the ranks disagree, the cause is this: {_OUT_OF_ORDER}"
            raise DistBackendError(message) from error
        if largest.tolist() != marker:
            raise DistBackendError(f"commlib: {_OUT_OF_ORDER}")


def _finished(error: BaseException | None) -> Completion:
    completion = Completion(_SUCCEEDED.position)
    completion.finish(error)
    return completion
