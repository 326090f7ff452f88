"""Orders the collectives that are started from futures' callbacks, identically on every rank.

The order is that of a program in which each callback ran where it was attached. So a callback
gets a position when it is attached, and collectives with later positions wait until it returns.
That wait times out, since the callback may depend on them. Collectives that overtake a callback
are counted, and the ranks compare the counts before that callback's own collectives run.
"""

import itertools
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from ._completion import Completion, Position

# How long a callback may block another group, or its own group while it waits for a message.
HOLD_SECONDS = 5.0

Group = Hashable


class _Registry:
    def __init__(self) -> None:
        # Guards positions and counts. Adding a callback needs no lock, so readers take a copy.
        self.lock = threading.RLock()
        self.unfinished: dict[Callback, None] = {}
        # Each is called once, when a callback next starts to wait or returns.
        self.watchers: set[Callable[[], None]] = set()

    def notify(self) -> None:
        while self.watchers:
            self.watchers.pop()()


class _Running(threading.local):
    callback: "Callback | None" = None


registry = _Registry()
running = _Running()
_sequence = itertools.count()

os.register_at_fork(after_in_child=lambda: _Registry.__init__(registry))


class Callback(Completion):
    """Calls `function` after `sources`. `group` is None if a message is among them."""

    def __init__(
        self, function: Callable[[], None], sources: Sequence[Completion], group: Group | None
    ) -> None:
        super().__init__(next_position())
        parent = running.callback
        self._function: Callable[[], None] | None = function
        self._sources = sources
        self._attached_at = self._position
        self._claim = threading.Lock()
        self._awaited: Completion | None = None
        self._awaited_since = 0.0
        self.thread: int = parent.thread if parent else threading.get_ident()
        # A message may never arrive, so its callback blocks no collective.
        self.is_ordered: bool = group is not None and (parent is None or parent.is_ordered)
        self._groups: set[Group] = {group, *(parent._groups if parent else ())}
        # For each group that stopped waiting for this callback: how many collectives overtook it.
        self.overtakers: Counter[Group] = Counter()

    @property
    def position(self) -> Position:
        """While the callback waits for a later operation, its position is just after that one."""
        awaited = self._awaited
        if self.is_ordered and awaited is not None and _is_ordered(awaited):
            end = _end(awaited.position)
            if end > _end(self._position):
                return end + self._attached_at
        return self._position

    def register(self, schedule: Callable[[], None]) -> None:
        """Adds this callback to the registry. `schedule` must arrange for `run` to be called."""
        try:
            if parent := running.callback:
                with registry.lock:
                    self.overtakers = parent.overtakers.copy()
                    registry.unfinished[self] = None
            else:
                registry.unfinished[self] = None
            schedule()
        except BaseException:
            # After an interrupt, a callback that will never run must not block collectives.
            if self._claim.acquire(blocking=False):
                self._retire()
            raise

    def run(self) -> None:
        if not self._claim.acquire(blocking=False) or self._function is None:
            return
        outer, running.callback = running.callback, self
        try:
            for source in self._sources:
                wait(source)
            self._function()
        finally:
            running.callback = outer
            self._retire()

    def precedes(self, position: Position) -> bool:
        return self._position < position and _end(self.position) < position

    def holds_until(self, group: Group, thread: int, since: float, timeout: float) -> float:
        """When a later collective, which began to wait at `since`, may overtake this callback."""
        if not self.is_ordered or group in self.overtakers:
            return -math.inf
        if group not in self._groups:
            # Different threads' calls on different groups have no order to keep.
            return since + HOLD_SECONDS if thread == self.thread else -math.inf
        if self._awaited is not None and not _is_ordered(self._awaited):
            return max(since, self._awaited_since) + HOLD_SECONDS
        return since + timeout

    def wait_for(self, completion: Completion, seconds: float | None) -> bool:
        with registry.lock:
            link: Completion | None = completion
            while isinstance(link, Callback):
                if link is self:
                    return False
                link = link._awaited
            self._awaited, self._awaited_since = completion, time.monotonic()
            registry.notify()
        try:
            return completion.wait(seconds)
        finally:
            with registry.lock:
                self._position, self._awaited = self.position, None

    def _retire(self) -> None:
        self._function, self._sources = None, ()
        with registry.lock:
            registry.unfinished.pop(self, None)
            registry.notify()
        self.finish()


def next_position() -> Position:
    """The position for an operation or callback that this thread starts now."""
    callback = running.callback
    return (*callback.position, next(_sequence)) if callback else last_position()


def last_position() -> Position:
    return (next(_sequence),)


def before(position: Position) -> list[Callback]:
    return [callback for callback in list(registry.unfinished) if callback.precedes(position)]


def wait(completion: Completion, seconds: float | None = None) -> bool:
    """Waits for `completion`. A callback that calls this stops blocking that operation."""
    callback = running.callback
    return callback.wait_for(completion, seconds) if callback else completion.wait(seconds)


def _is_ordered(completion: Completion) -> bool:
    return completion.is_ordered if isinstance(completion, Callback) else bool(completion.position)


def _end(position: Position) -> Position:
    """A position that sorts after every position with this prefix."""
    return (*position, math.inf)
