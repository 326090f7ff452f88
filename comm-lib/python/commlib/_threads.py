"""Worker threads, and lanes that run tasks on them in order."""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

Task = Callable[[], None]
"""Reports its own errors instead of raising them."""


class Pool:
    """Grows whenever no thread is free, because a task may wait for a later one.

    ThreadPoolExecutor would join its threads at exit before we could interrupt their calls.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._free = 0
        self._closed = False

    def run(self, task: Task) -> None:
        with self._lock:
            if not self._closed:
                if self._free:
                    self._free -= 1
                else:
                    thread = threading.Thread(target=self._serve, name="commlib", daemon=True)
                    thread.start()
                    self._threads.append(thread)
                self._tasks.put(task)
                return
        task()

    def close(self, patience_seconds: float) -> None:
        """Ends the threads. Later tasks run on their caller's."""
        with self._lock:
            self._closed = True
            threads, self._threads = self._threads, []
        for _ in threads:
            self._tasks.put(None)
        deadline = time.monotonic() + patience_seconds
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task  # An idle thread should not keep tensors alive.
            with self._lock:
                self._free += 1


class Lane:
    """Runs tasks one at a time, in the order they were submitted."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.Lock()
        self._became_idle = threading.Condition(self._lock)
        self._queued: deque[Task] = deque()
        self._busy = False
        self._is_watched = False

    def submit(self, task: Task) -> None:
        with self._lock:
            was_busy, self._busy = self._busy, True
            self._queued.append(task)
        if not was_busy:
            self._pool.run(self._drain)

    def take_if_idle(self) -> bool:
        """Lets the caller run something in turn on its own thread, until `give_back`."""
        with self._lock:
            was_busy, self._busy = self._busy, True
        return not was_busy

    def give_back(self) -> None:
        if self._keep_going():
            self._pool.run(self._drain)

    def wait_until_idle(self) -> None:
        with self._lock:
            self._is_watched = True
            self._became_idle.wait_for(lambda: not self._busy)

    def _drain(self) -> None:
        while self._keep_going():
            self._queued.popleft()()

    def _keep_going(self) -> bool:
        """For the lane's holder, who gives it up if nothing is queued."""
        with self._lock:
            if not self._queued:
                self._busy = False
                if self._is_watched:
                    self._became_idle.notify_all()
            return self._busy
