"""The outcome of something that a worker finishes, and the wait for it.

threading.Event and concurrent.futures will not do: an interrupt can leave their locks held.
"""

import contextlib
import threading
from collections.abc import Callable

Position = tuple[float, ...]
"""A place in program order. What a callback starts has the callback's position as its prefix."""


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
        """True if the listener will be called. Otherwise this is done, and it may have been."""
        if not self.done:
            self._listeners.append(listener)
        return not self.done

    def wait(self, seconds: float | None = None) -> bool:
        if not self.done:
            gate = threading.Lock()
            gate.acquire()
            limit = -1 if seconds is None else max(0, min(seconds, threading.TIMEOUT_MAX))
            if self.listen(gate.release) and not gate.acquire(timeout=limit):
                with contextlib.suppress(ValueError):
                    self._listeners.remove(gate.release)
        return self.done
