"""Times out sends and receives. As in Gloo, the time counts only once the program waits for one.

The library would count from the moment that a message is posted, so its own timeout is off.
"""

import time
from datetime import timedelta

from ._communicator import Communicator
from ._completion import Completion
from ._threads import Pool, SerialQueue

# How soon a wait in progress notices that the timeout has changed.
_POLL_SECONDS = 0.25


class MessageTimeouts:
    def __init__(self, comm: Communicator, pool: Pool) -> None:
        self.timeout_seconds = comm.timeout_seconds
        self._comm = comm
        # Messages expire in the order that they are queued, so one thread can watch them all.
        self._watched = SerialQueue(pool)
        comm.set_timeout(timedelta.max)

    def watch(self, message: "Message") -> None:
        """Enforces the timeout from now on, in the background."""
        since = time.monotonic()
        self._watched.submit(lambda: self.wait(message, since))

    def wait(self, message: "Message", since: float) -> None:
        """Waits for `message`. The timeout closes the communicator, which fails the message."""
        while (left := since + self.timeout_seconds - time.monotonic()) > 0:
            if message.wait(min(left, _POLL_SECONDS)):
                return
        if not message.done:
            self._comm.close(
                f"the timeout passed: rank {message.peer} did not {message.peer_action} "
                f"within {self.timeout_seconds:g}s"
            )


class Message(Completion):
    """A send or receive, which ends when `peer` does `peer_action`."""

    def __init__(self, timeouts: MessageTimeouts, peer: int, peer_action: str) -> None:
        super().__init__()
        self.peer = peer
        self.peer_action = peer_action
        self._timeouts = timeouts

    def wait(self, seconds: float | None = None) -> bool:
        if seconds is None and not self.done:
            self._timeouts.wait(self, time.monotonic())
        return super().wait(seconds)

    def start_timeout(self) -> None:
        if not self.done:
            self._timeouts.watch(self)
