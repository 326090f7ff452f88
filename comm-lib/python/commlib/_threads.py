"""Worker threads, and queues that run tasks on them in order.

A signal handler can raise after any call on the main thread. So submitting a task changes
only a queue. The workers own all other state, and start all further threads.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

Task = Callable[[], object]
"""Reports its own errors instead of raising them."""

_IDLE_SECONDS = 1.0
_THROTTLED_TASKS = 16
_STALL_SECONDS = 0.1

_Item = TypeVar("_Item")


class Pool:
    """Keeps one idle thread, because a task may wait for a later one. Other idle threads exit.

    ThreadPoolExecutor would join its threads at exit before we could interrupt their calls.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._closing_lock = threading.RLock()
        self._closed = False
        self._threads_lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._permits = threading.Semaphore(_THROTTLED_TASKS)
        self._throttled = SerialQueue(self)
        with self._threads_lock:
            self._add_thread()

    def run(self, task: Task) -> None:
        with self._closing_lock:
            if not self._closed:
                self._tasks.put(task)
                return
        task()

    def run_throttled(self, task: Task) -> None:
        """Runs up to _THROTTLED_TASKS at once, and starts another only if they all stall."""

        def run_with_permit() -> None:
            task()
            self._permits.release()

        def start() -> None:
            self.run(run_with_permit if self._permits.acquire(timeout=_STALL_SECONDS) else task)

        self._throttled.submit(start)

    def close(self, timeout_seconds: float) -> None:
        """Ends the threads. Later tasks run on the caller's thread."""
        with self._closing_lock:
            self._closed = True
            self._tasks.put(None)
        deadline = time.monotonic() + timeout_seconds
        while (seconds := deadline - time.monotonic()) > 0:
            with self._threads_lock:
                others = self._threads - {threading.current_thread()}
            running = [thread for thread in others if thread.is_alive()]
            if not running:
                return
            running[0].join(seconds)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="commlib", daemon=True)
        thread.start()
        self._threads.add(thread)
        self._idle += 1

    def _serve(self) -> None:
        while (task := self._next_task()) is not None:
            task()
            del task  # An idle thread should not keep tensors alive.
            with self._threads_lock:
                self._idle += 1

    def _next_task(self) -> Task | None:
        seconds: float | None = _IDLE_SECONDS
        while True:
            try:
                task = self._tasks.get(timeout=seconds)
                break
            except Empty:
                with self._threads_lock:
                    if self._idle > 1:
                        self._idle -= 1
                        self._threads.remove(threading.current_thread())
                        return None
                seconds = None
        if task is None:
            self._tasks.put(None)  # For the next thread.
            return None
        with self._threads_lock:
            self._idle -= 1
            if not self._idle:
                # If the system has no thread left, later tasks wait for one of ours.
                with contextlib.suppress(RuntimeError):
                    self._add_thread()
        return task


class SerialQueue:
    """Runs tasks one at a time, in the order they were submitted."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._queued: deque[Task] = deque()
        self._draining = threading.Lock()

    def submit(self, task: Task) -> None:
        enqueue_and_wake(task, self._queued, self._wake)

    def is_busy(self) -> bool:
        return bool(self._queued) or self._draining.locked()

    def _wake(self) -> None:
        if not self._draining.locked():
            self._pool.run(self._drain)

    def _drain(self) -> None:
        # The outer loop finds a task that came just before the lock was released.
        while self._queued and self._draining.acquire(blocking=False):
            try:
                while self._queued:
                    self._queued.popleft()()
            finally:
                self._draining.release()


def enqueue_and_wake(item: _Item, queue: deque[_Item], wake: Task) -> None:
    """Queues an item and wakes its consumer, even if an interrupt comes between the two."""
    try:
        queue.append(item)
        wake()
    except BaseException:
        wake()
        raise
