"""The outcome of an operation or callback that runs on a worker thread.

threading.Event and concurrent.futures will not do: an interrupt can leave their locks held.
"""

import contextlib
import threading
from collections.abc import Callable

Position = tuple[float, ...]
"""A position in program order. An operation started by a callback has its position as a prefix."""


class Completion:
    def __init__(self, position: Position = ()) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._position = position
        self._listeners: list[Callable[[], object]] = []

    @property
    def position(self) -> Position:
        """Empty for a message, which is not ordered with collectives."""
        return self._position

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error
        self.done = True
        for listener in self._listeners.copy():
            listener()
        self._listeners.clear()

    def listen(self, listener: Callable[[], object]) -> bool:
        """True if `listener` will be called. False if done, when it may or may not be called."""
        if not self.done:
            self._listeners.append(listener)
        return not self.done

    def start_timeout(self) -> None:
        """Says that something waits for this without calling `wait`. Only a message needs it."""

    def wait(self, seconds: float | None = None) -> bool:
        if not self.done:
            wakeup = threading.Lock()
            wakeup.acquire()
            limit = -1 if seconds is None else max(0, min(seconds, threading.TIMEOUT_MAX))
            if self.listen(wakeup.release) and not wakeup.acquire(timeout=limit):
                with contextlib.suppress(ValueError):
                    self._listeners.remove(wakeup.release)
        return self.done
