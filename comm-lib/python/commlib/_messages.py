"""Tagged sends and receives. The C library matches only by order, so each message has a header."""

import struct
import threading
from collections import deque
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from ._communicator import Communicator
from ._completion import Completion
from ._library import PeerLostError
from ._message_timeouts import Message, MessageTimeouts
from ._tensors import allocate, check, check_outputs, readable, writable, write_back
from ._threads import Pool, SerialQueue, enqueue_and_wake
from ._work import Work

# The tag, the element count and the name of the type.
_HEADER = struct.Struct("qq32s")

_Item = TypeVar("_Item")


class Messenger:
    def __init__(self, comm: Communicator, pool: Pool) -> None:
        self._comm = comm
        self._pool = pool
        self.timeouts = MessageTimeouts(comm, pool)
        self._send_queues = [SerialQueue(pool) for _ in range(comm.size)]
        self._inboxes = [_Inbox(comm, peer, pool) for peer in range(comm.size)]

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        check(tensor)
        self._comm.check_rank(peer)
        header = _pack_header(tag, tensor)
        sent = Message(self.timeouts, peer, f"receive the message with tag {tag}")

        def task() -> None:
            try:
                values = readable(tensor)
                self._comm.send(header, peer)
                self._comm.send(values, peer)
            except Exception as error:
                _close_unless_peer_lost(self._comm, error)
                sent.finish(error)
            else:
                sent.finish()

        self._send_queues[peer].submit(task)
        return Work(sent, [tensor], self._pool)

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Work:
        check(tensor)
        check_outputs(tensor)
        self._comm.check_rank(peer)
        received = Message(self.timeouts, peer, f"send a message with tag {tag}")
        self._inboxes[peer].post(_Receive(tag, tensor, received))
        return Work(received, [tensor], self._pool, source=peer)

    def wait_for_sends(self) -> None:
        for peer, queue in enumerate(self._send_queues):
            if queue.is_busy():
                last = Message(self.timeouts, peer, "receive this rank's last messages")
                queue.submit(last.finish)
                last.wait()


class _Receive(NamedTuple):
    tag: int
    tensor: Tensor
    completion: Completion


class _QueuesByTag(Generic[_Item]):
    def __init__(self) -> None:
        self._queues: dict[int, deque[_Item]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, tag: int, item: _Item) -> None:
        self._queues.setdefault(tag, deque()).append(item)

    def take(self, tag: int) -> _Item | None:
        if tag not in self._queues:
            return None
        item = self._queues[tag].popleft()
        if not self._queues[tag]:
            del self._queues[tag]
        return item

    def take_all(self) -> list[_Item]:
        queues, self._queues = self._queues, {}
        return [item for queue in queues.values() for item in queue]


class _Inbox:
    """Matches one peer's messages with receives. It reads only while a receive is waiting."""

    def __init__(self, comm: Communicator, peer: int, pool: Pool) -> None:
        self._comm = comm
        self._peer = peer
        self._pool = pool
        self._posted: deque[_Receive] = deque()
        # Only worker threads use the fields below, and signal handlers never run on those.
        self._lock = threading.Lock()
        self._is_reading = False
        self._waiting: _QueuesByTag[_Receive] = _QueuesByTag()
        self._early: _QueuesByTag[Tensor] = _QueuesByTag()

    def post(self, receive: _Receive) -> None:
        enqueue_and_wake(receive, self._posted, lambda: self._pool.run(self._match))

    def _match(self) -> None:
        matches = []
        with self._lock:
            while self._posted:
                receive = self._posted.popleft()
                if (message := self._early.take(receive.tag)) is None:
                    self._waiting.add(receive.tag, receive)
                else:
                    matches.append((message, receive))
            is_reader, self._is_reading = not self._is_reading, True
        while matches:
            self._deliver(*matches.pop(0))
        if is_reader:
            self._read_while_awaited()

    def _read_while_awaited(self) -> None:
        try:
            while self._keep_reading():
                self._read_message()
        except Exception as error:
            _close_unless_peer_lost(self._comm, error)
            with self._lock:
                unmatched, self._is_reading = self._waiting.take_all(), False
            for receive in unmatched:
                receive.completion.finish(error)

    def _keep_reading(self) -> bool:
        with self._lock:
            self._is_reading = bool(self._waiting)
            return self._is_reading

    def _read_message(self) -> None:
        tag, count, dtype = _read_header(self._comm, self._peer)
        with self._lock:
            receive = self._waiting.take(tag)
        try:
            if receive is not None and _fits(receive.tensor, count, dtype):
                message = writable(receive.tensor)
            else:
                message = allocate(count, dtype)
            self._comm.receive(message, self._peer)
        except Exception as error:
            if receive is not None:
                receive.completion.finish(error)
            raise
        if receive is None:
            with self._lock:
                receive = self._waiting.take(tag)  # It may have been posted meanwhile.
                if receive is None:
                    self._early.add(tag, message)
                    return
        self._deliver(message, receive)

    def _deliver(self, message: Tensor, receive: _Receive) -> None:
        tag, tensor, completion = receive
        try:
            if not _fits(tensor, message.numel(), message.dtype):
                raise DistBackendError(
                    f"commlib: rank {self._peer} sent {message.numel()} of {message.dtype} with "
                    f"tag {tag}, but the receive is for {tensor.numel()} of {tensor.dtype}"
                )
            write_back(tensor, message)
        except Exception as error:
            completion.finish(error)
        else:
            completion.finish()


def _close_unless_peer_lost(comm: Communicator, error: Exception) -> None:
    """A lost peer affects only its own messages. Other errors may leave one half transferred."""
    if not isinstance(error, PeerLostError):
        comm.close_after(error)


def _fits(tensor: Tensor, count: int, dtype: torch.dtype) -> bool:
    return tensor.numel() == count and tensor.dtype == dtype


def _pack_header(tag: int, tensor: Tensor) -> Tensor:
    type_name = str(tensor.dtype).removeprefix("torch.")
    header = bytearray(_HEADER.pack(tag, tensor.numel(), type_name.encode()))
    return torch.frombuffer(header, dtype=torch.uint8)


def _read_header(comm: Communicator, peer: int) -> tuple[int, int, torch.dtype]:
    header = bytearray(_HEADER.size)
    comm.receive(torch.frombuffer(header, dtype=torch.uint8), peer)
    tag, count, type_name = _HEADER.unpack(header)
    return tag, count, getattr(torch, type_name.rstrip(b"\0").decode())
