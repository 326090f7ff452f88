"""Tagged sends and receives. The C library matches only by order, so each message has a header."""

import struct
import threading
from collections import deque
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from ._communicator import Communicator
from ._tensors import blank, check, readable, writable, write_back
from ._threads import Lane, Pool
from ._work import Work

# The tag, the element count and the name of the type.
_HEADER = struct.Struct("qq32s")

_Item = TypeVar("_Item")


class Messenger:
    def __init__(self, comm: Communicator, pool: Pool) -> None:
        self._comm = comm
        self._pool = pool
        self._send_lanes = [Lane(pool) for _ in range(comm.size)]
        self._inboxes = [_Inbox(comm, peer, Lane(pool)) for peer in range(comm.size)]

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        check(tensor)
        self._comm.check_rank(peer)
        header = _pack_header(tag, tensor)
        work = Work([tensor], self._pool)

        def task() -> None:
            try:
                self._comm.send([header, readable(tensor)], peer)
            except Exception as error:
                self._comm.close_after(error)
                work.finish(error)
            else:
                work.finish()

        self._send_lanes[peer].submit(task)
        return work

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Work:
        check(tensor)
        self._comm.check_rank(peer)
        work = Work([tensor], self._pool, source=peer)
        self._inboxes[peer].post(tag, _Receive(tensor, work))
        return work

    def wait_for_sends(self) -> None:
        for lane in self._send_lanes:
            lane.wait_until_idle()


class _Receive(NamedTuple):
    tensor: Tensor
    work: Work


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

    def __init__(self, comm: Communicator, peer: int, lane: Lane) -> None:
        self._comm = comm
        self._peer = peer
        self._lane = lane
        self._lock = threading.Lock()
        self._waiting: _QueuesByTag[_Receive] = _QueuesByTag()
        self._early: _QueuesByTag[Tensor] = _QueuesByTag()

    def post(self, tag: int, receive: _Receive) -> None:
        with self._lock:
            message = self._early.take(tag)
            if message is None:
                self._waiting.add(tag, receive)
        if message is None:
            self._lane.submit(self._read_while_awaited)
        else:
            self._deliver(tag, message, receive)

    def _read_while_awaited(self) -> None:
        try:
            while self._waiting:
                self._read_message()
        except Exception as error:
            self._comm.close_after(error)
            with self._lock:
                stranded = self._waiting.take_all()
            for receive in stranded:
                receive.work.finish(error)

    def _read_message(self) -> None:
        tag, count, dtype = _read_header(self._comm, self._peer)
        with self._lock:
            receive = self._waiting.take(tag)
        try:
            if receive is not None and _fits(receive.tensor, count, dtype):
                message = writable(receive.tensor)
            else:
                message = blank(count, dtype)
            self._comm.receive(message, self._peer)
        except Exception as error:
            if receive is not None:
                receive.work.finish(error)
            raise
        if receive is None:
            with self._lock:
                receive = self._waiting.take(tag)  # It may have been posted meanwhile.
                if receive is None:
                    self._early.add(tag, message)
                    return
        self._deliver(tag, message, receive)

    def _deliver(self, tag: int, message: Tensor, receive: _Receive) -> None:
        tensor, work = receive
        try:
            if not _fits(tensor, message.numel(), message.dtype):
                raise DistBackendError(
                    f"commlib: rank {self._peer} sent {message.numel()} of {message.dtype} with "
                    f"tag {tag}, but the receive is for {tensor.numel()} of {tensor.dtype}"
                )
            write_back(tensor, message)
        except Exception as error:
            work.finish(error)
        else:
            work.finish()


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
