"""The methods that torch.distributed calls, under torch's names and with its argument shapes."""

# torch's stubs list overloads that torch.distributed never uses on a back end.
# mypy: disable-error-code="override"

import atexit
import os
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _collectives, _rendezvous
from ._collectives import Job
from ._messages import Messenger
from ._threads import Lane, Pool
from ._work import Work

BACKEND_NAME = "commlib"

# Closing ends our own waits at once. This bounds the wait for a user's callback.
_CALLBACK_PATIENCE_SECONDS = 5.0

# One of torch's option classes, which share no base. None stands for its defaults.
_Options = Any
_Item = TypeVar("_Item")


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: _DistributedBackendOptions, _backend_options: _Options) -> None:
        super().__init__(group.group_rank, group.group_size)  # type: ignore[call-arg]
        self._name = ""
        self._description = ""
        self._comm, self._message_comm = _rendezvous.join(group)
        self._pool = Pool()
        self._lane = Lane(self._pool)
        self._messenger = Messenger(self._message_comm, self._pool)
        self._owner_pid = os.getpid()
        # A worker that is still inside torch when the interpreter ends would crash the process.
        atexit.register(self.abort)

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        """Finishes what peers may be waiting for, then closes. Unmatched receives fail."""
        if os.getpid() == self._owner_pid:
            self._lane.wait_until_idle()
            self._messenger.wait_for_sends()
        self._close("the process group was destroyed")

    def abort(self) -> None:
        self._close("the process group was aborted")

    def barrier(self, opts: _Options = None) -> Work:
        return self._start([self._comm.barrier], [], opts)

    def allreduce(self, tensors: Tensor | list[Tensor], opts: _Options = None) -> Work:
        tensor = _only(tensors) if isinstance(tensors, list) else tensors
        return self._start([_collectives.all_reduce(self._comm, tensor, _op(opts))], [tensor], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: _Options = None) -> Work:
        jobs = [_collectives.all_reduce(self._comm, tensor, _op(opts)) for tensor in tensors]
        return self._start(jobs, tensors, opts)

    def broadcast(self, tensors: list[Tensor], opts: _Options = None) -> Work:
        job = _collectives.broadcast(self._comm, _only(tensors), _root(opts))
        return self._start([job], tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: _Options = None) -> Work:
        job = _collectives.reduce(self._comm, _only(tensors), _op(opts), _root(opts))
        return self._start([job], tensors, opts)

    def allgather(
        self, outputs: list[list[Tensor]], sources: list[Tensor], opts: _Options = None
    ) -> Work:
        job = _collectives.all_gather_list(self._comm, list(_only(outputs)), _only(sources))
        return self._start([job], _only(outputs), opts)

    def allgather_coalesced(
        self, outputs_by_rank: list[list[Tensor]], sources: list[Tensor], opts: _Options = None
    ) -> Work:
        if any(len(outputs) != len(sources) for outputs in outputs_by_rank):
            raise ValueError(f"commlib: each rank's output list needs {len(sources)} tensors")
        jobs = [
            _collectives.all_gather_list(self._comm, [row[i] for row in outputs_by_rank], source)
            for i, source in enumerate(sources)
        ]
        return self._start(jobs, [output for row in outputs_by_rank for output in row], opts)

    def _allgather_base(self, output: Tensor, source: Tensor, opts: _Options = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [source], opts)

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], sources: list[Tensor], opts: _Options = None
    ) -> Work:
        jobs = [
            _collectives.all_gather_tensor(self._comm, output, source)
            for output, source in zip(outputs, sources, strict=True)
        ]
        return self._start(jobs, outputs, opts)

    def reduce_scatter(
        self, outputs: list[Tensor], sources: list[list[Tensor]], opts: _Options = None
    ) -> Work:
        parts = list(_only(sources))
        job = _collectives.reduce_scatter_list(self._comm, _only(outputs), parts, _op(opts))
        return self._start([job], outputs, opts)

    def _reduce_scatter_base(self, output: Tensor, source: Tensor, opts: _Options = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [source], opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], sources: list[Tensor], opts: _Options = None
    ) -> Work:
        jobs = [
            _collectives.reduce_scatter_tensor(self._comm, output, source, _op(opts))
            for output, source in zip(outputs, sources, strict=True)
        ]
        return self._start(jobs, outputs, opts)

    def gather(
        self, outputs: list[list[Tensor]], sources: list[Tensor], opts: _Options = None
    ) -> Work:
        parts = list(_only(outputs)) if outputs else []
        job = _collectives.gather(self._comm, parts, _only(sources), _root(opts))
        return self._start([job], parts, opts)

    def scatter(
        self, outputs: list[Tensor], sources: list[list[Tensor]], opts: _Options = None
    ) -> Work:
        parts = list(_only(sources)) if sources else []
        job = _collectives.scatter(self._comm, _only(outputs), parts, _root(opts))
        return self._start([job], outputs, opts)

    def alltoall(self, outputs: list[Tensor], sources: list[Tensor], opts: _Options = None) -> Work:
        job = _collectives.all_to_all(self._comm, list(outputs), list(sources))
        return self._start([job], outputs, opts)

    def alltoall_base(
        self,
        output: Tensor,
        source: Tensor,
        output_splits: list[int],
        source_splits: list[int],
        opts: _Options = None,
    ) -> Work:
        outputs = _collectives.split_rows(self._comm, output, output_splits)
        sources = _collectives.split_rows(self._comm, source, source_splits)
        return self._start([_collectives.all_to_all(self._comm, outputs, sources)], [output], opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._messenger.send(_only(tensors), peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._messenger.receive(_only(tensors), peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> NoReturn:
        # The C library can neither look for a message without waiting nor cancel one receive.
        raise NotImplementedError("commlib cannot receive from any source: name the sender")

    def _start(self, jobs: Sequence[Job], outputs: Sequence[Tensor], opts: _Options) -> Work:
        if getattr(opts, "asyncOp", True) or not self._lane.take_if_idle():
            queued = Work(list(outputs), self._pool)
            self._lane.submit(lambda: queued.finish(self._run(jobs)))
            return queued
        try:
            error = self._run(jobs)
        finally:
            self._lane.give_back()
        work = Work(list(outputs), self._pool, succeeded=error is None)
        if error is not None:
            work.finish(error)
        return work

    def _run(self, jobs: Sequence[Job]) -> BaseException | None:
        try:
            for job in jobs:
                job()
        except BaseException as error:
            self._comm.close_after(error)
            return error
        return None

    def _close(self, reason: str) -> None:
        atexit.unregister(self.abort)
        # A forked child has none of the threads, and may have inherited their locks held.
        if os.getpid() == self._owner_pid:
            self._comm.close(reason)
            self._message_comm.close(reason)
            self._pool.close(_CALLBACK_PATIENCE_SECONDS)


def _only(items: Sequence[_Item]) -> _Item:
    if len(items) != 1:
        raise ValueError(f"commlib takes one tensor for each rank, not {len(items)}")
    return items[0]


def _op(opts: _Options) -> dist.ReduceOp:
    op: dist.ReduceOp = (opts or dist.AllreduceOptions()).reduceOp
    return op


def _root(opts: _Options) -> int:
    return 0 if opts is None else int(opts.rootRank)
