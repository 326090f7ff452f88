"""The methods that torch.distributed calls, under torch's names and with its argument shapes."""

# `overloaded` adds the other signatures of torch's stubs, which mypy cannot see.
# mypy: disable-error-code="override"

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from . import _collectives, _rendezvous
from ._backend import BACKEND_NAME, Backend, register_placeholder
from ._collectives import Job
from ._messages import Messenger
from ._overloads import overloaded
from ._scheduler import Scheduler
from ._tensors import check_outputs, unwrap, unwrap_all
from ._threads import Pool
from ._work import Work

# Closing ends our own waits at once. This bounds the wait for a user's callback.
_CALLBACK_TIMEOUT_SECONDS = 5.0

_NO_TIME = timedelta(0)

# One of torch's option classes, which share no base.
_Options = Any
# torch passes a list with an item for each device. A method's short form passes just the item.
_Tensors = Tensor | Sequence[Tensor]
_Lists = Sequence[Tensor] | Sequence[Sequence[Tensor]]


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: c10d._DistributedBackendOptions, _backend_options: _Options) -> None:
        super().__init__(group.group_rank, group.group_size)  # type: ignore[call-arg]
        self._name = ""
        self._description = ""
        register_placeholder(self, group.group_rank, group.group_size)
        self._comm, self._message_comm = _rendezvous.init_communicators(group)
        self._pool = Pool()
        self._store = group.store
        self._scheduler = Scheduler(self._comm, self._pool)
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

    def get_group_store(self) -> c10d.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> Backend:
        kind = torch.device(device).type
        if kind != "cpu":
            raise RuntimeError(f"No backend type associated with device type {kind}")
        return Backend(self)

    get_backend = _get_backend

    def _get_sequence_number_for_group(self) -> int:
        return self._scheduler.sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout <= _NO_TIME:
            raise ValueError(f"commlib: a timeout must be positive, not {timeout}")
        self._comm.set_timeout(timeout)
        self._messenger.timeouts.timeout_seconds = timeout.total_seconds()

    def shutdown(self) -> None:
        """Finishes what peers may be waiting for, then closes. Unmatched receives fail."""
        if os.getpid() == self._owner_pid:
            self._scheduler.flush()
            self._messenger.wait_for_sends()
        self._close("the process group was destroyed")

    def abort(self) -> None:
        self._close("the process group was aborted")

    @overloaded(c10d.BarrierOptions)
    def barrier(self, opts: _Options) -> Work:
        return self._start([self._comm.barrier], [], opts)

    @overloaded(c10d.AllreduceOptions, "op", tensors="tensor")
    def allreduce(self, tensors: _Tensors, opts: _Options) -> Work:
        tensor = _only(tensors)
        jobs = _collectives.all_reduce(self._comm, tensor, tensor, opts.reduceOp)
        return self._start(jobs, [tensor], opts)

    @overloaded(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: list[Tensor], opts: _Options) -> Work:
        tensors = unwrap_all(tensors)
        jobs = _collectives.coalesce(
            lambda i, source: _collectives.all_reduce(
                self._comm, tensors[i], source, opts.reduceOp
            ),
            [[tensor] for tensor in tensors],
            tensors,
        )
        return self._start(jobs, tensors, opts)

    @overloaded(c10d.BroadcastOptions, "root", tensors="tensor")
    def broadcast(self, tensors: _Tensors, opts: _Options) -> Work:
        tensor = _only(tensors)
        jobs = _collectives.broadcast(self._comm, tensor, opts.rootRank)
        return self._start(jobs, [tensor], opts)

    @overloaded(c10d.ReduceOptions, "root", "op", tensors="tensor")
    def reduce(self, tensors: _Tensors, opts: _Options) -> Work:
        tensor = _only(tensors)
        jobs = _collectives.reduce(self._comm, tensor, opts.reduceOp, opts.rootRank)
        return self._start(jobs, [tensor], opts)

    @overloaded(c10d.AllgatherOptions, input_tensors="input_tensor")
    def allgather(self, output_tensors: _Lists, input_tensors: _Tensors, opts: _Options) -> Work:
        outputs = _only_list(output_tensors)
        jobs = _collectives.all_gather_list(self._comm, outputs, _only(input_tensors))
        return self._start(jobs, outputs, opts)

    @overloaded(c10d.AllgatherOptions)
    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: _Options
    ) -> Work:
        if any(len(outputs) != len(input_list) for outputs in output_lists):
            raise ValueError(f"commlib: each rank's output list needs {len(input_list)} tensors")
        by_rank = [unwrap_all(outputs) for outputs in output_lists]
        by_source = [[row[i] for row in by_rank] for i in range(len(input_list))]
        jobs = _collectives.coalesce(
            lambda i, source: _collectives.all_gather_list(self._comm, by_source[i], source),
            by_source,
            unwrap_all(input_list),
        )
        return self._start(jobs, [output for row in by_rank for output in row], opts)

    @overloaded(c10d.AllgatherOptions)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: _Options) -> Work:
        output = unwrap(output)
        jobs = _collectives.all_gather_tensor(self._comm, output, unwrap(input))
        return self._start(jobs, [output], opts)

    @overloaded(c10d.AllgatherOptions)
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options
    ) -> Work:
        outputs = unwrap_all(outputs)
        jobs = _collectives.coalesce(
            lambda i, source: _collectives.all_gather_tensor(self._comm, outputs[i], source),
            [[output] for output in outputs],
            unwrap_all(inputs),
        )
        return self._start(jobs, outputs, opts)

    @overloaded(c10d.ReduceScatterOptions, "op", output_tensors="output", input_tensors="input")
    def reduce_scatter(
        self, output_tensors: _Tensors, input_tensors: _Lists, opts: _Options
    ) -> Work:
        output, sources = _only(output_tensors), _only_list(input_tensors)
        jobs = _collectives.reduce_scatter_list(self._comm, output, sources, opts.reduceOp)
        return self._start(jobs, [output], opts)

    @overloaded(c10d.ReduceScatterOptions)
    def reduce_scatter_single(
        self, outputTensor: Tensor, inputTensor: Tensor, opts: _Options
    ) -> Work:
        output, source = unwrap(outputTensor), unwrap(inputTensor)
        jobs = _collectives.reduce_scatter_tensor(self._comm, output, source, opts.reduceOp)
        return self._start(jobs, [output], opts)

    @overloaded(c10d.ReduceScatterOptions)
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options
    ) -> Work:
        outputs, op = unwrap_all(outputs), opts.reduceOp
        jobs = _collectives.coalesce(
            lambda i, whole: _collectives.reduce_scatter_tensor(self._comm, outputs[i], whole, op),
            [[output] for output in outputs],
            unwrap_all(inputs),
        )
        return self._start(jobs, outputs, opts)

    @overloaded(c10d.GatherOptions, "root", input_tensors="input_tensor")
    def gather(self, output_tensors: _Lists, input_tensors: _Tensors, opts: _Options) -> Work:
        outputs = _only_list(output_tensors)
        jobs = _collectives.gather(self._comm, outputs, _only(input_tensors), opts.rootRank)
        return self._start(jobs, outputs, opts)

    @overloaded(c10d.GatherOptions)
    def gather_single(self, output: Tensor, input: Tensor, opts: _Options) -> Work:
        output = unwrap(output)
        jobs = _collectives.gather_tensor(self._comm, output, unwrap(input), opts.rootRank)
        return self._start(jobs, [output], opts)

    @overloaded(c10d.ScatterOptions, "root", output_tensors="output_tensor")
    def scatter(self, output_tensors: _Tensors, input_tensors: _Lists, opts: _Options) -> Work:
        output = _only(output_tensors)
        jobs = _collectives.scatter(self._comm, output, _only_list(input_tensors), opts.rootRank)
        return self._start(jobs, [output], opts)

    @overloaded(c10d.AllToAllOptions)
    def alltoall(
        self, output_tensors: list[Tensor], input_tensors: list[Tensor], opts: _Options
    ) -> Work:
        outputs = unwrap_all(output_tensors)
        jobs = _collectives.all_to_all(self._comm, outputs, unwrap_all(input_tensors))
        return self._start(jobs, outputs, opts)

    @overloaded(c10d.AllToAllOptions)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: _Options,
    ) -> Work:
        output = unwrap(output)
        outputs = _collectives.split_rows(self._comm, output, output_split_sizes)
        sources = _collectives.split_rows(self._comm, unwrap(input), input_split_sizes)
        check_outputs(output)
        return self._start(_collectives.all_to_all(self._comm, outputs, sources), [output], opts)

    # torch's other names for these, some of which only older versions use.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self._messenger.send(_only(tensors), dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self._messenger.receive(_only(tensors), srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> NoReturn:
        # The C library can neither look for a message without waiting nor cancel one receive.
        raise NotImplementedError("commlib cannot receive from any source: name the sender")

    def _start(self, jobs: Sequence[Job], outputs: list[Tensor], opts: _Options) -> Work:
        timeout = opts.timeout  # Negative unless it was set.
        completion = self._scheduler.start(
            jobs, timeout if timeout > _NO_TIME else None, opts.asyncOp
        )
        return Work(completion, outputs, self._pool, self._scheduler)

    def _close(self, reason: str) -> None:
        # A forked child has none of the threads, and may have inherited their locks held.
        if os.getpid() == self._owner_pid:
            self._comm.close(reason)
            self._message_comm.close(reason)
            self._scheduler.close()
            self._pool.close(_CALLBACK_TIMEOUT_SECONDS)
        atexit.unregister(self.abort)


def _only(tensors: _Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return unwrap(tensors)
    if len(tensors) != 1:
        raise ValueError(f"commlib takes one tensor for each rank, not {len(tensors)}")
    return unwrap(tensors[0])


def _only_list(lists: Sequence[Any]) -> list[Tensor]:
    if not lists or isinstance(lists[0], Tensor):
        return unwrap_all(lists)
    if len(lists) != 1:
        raise ValueError(f"commlib takes one list of tensors for each rank, not {len(lists)}")
    return unwrap_all(lists[0])
