"""Makes torch's futures for our operations, and hands their callbacks to `_callbacks`.

A subclass will not do. Only `then` can give a future an error that C++ waiters such as DDP see,
and it returns the base class. So the base class's methods are wrapped, and act as before on
every future that is not ours.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from . import _callbacks
from ._callbacks import Callback
from ._completion import Completion
from ._scheduler import Scheduler
from ._threads import Pool

# torch's stubs do not tell torch._C.Future from its subclass.
Future = Any
_Function = Callable[[Future], object]

_native: Any = torch._C
_native_then = _native.Future.then
_native_add_done_callback = _native.Future.add_done_callback
_native_wait = _native.Future.wait
_native_collect_all = _native._collect_all


class Source(NamedTuple):
    """The operations that a future waits for. `scheduler` is None if one of them is a message."""

    completions: Sequence[Completion]
    scheduler: Scheduler | None
    pool: Pool


# Keyed by id(future). WeakKeyDictionary cleans up in Python code, which would swallow an interrupt.
_sources: dict[int, tuple[Source, weakref.ref[Future]]] = {}


def create(source: Source, result: Callable[[], object]) -> Future:
    """A future for one operation. It gets what `result` returns or raises."""
    _wrap_torch()
    (completion,) = source.completions
    if not completion.done:
        trigger, future = _triggered(result)
        if completion.listen(lambda: source.pool.run(lambda: trigger.set_result(None))):
            return _track(future, source)
    if completion.error is None:
        future = _native.Future([])
        future.set_result(result())
    else:
        trigger, future = _triggered(result)
        trigger.set_result(None)
    return _track(future, source)


@functools.cache
def _wrap_torch() -> None:
    _native.Future.then = _then
    _native.Future.add_done_callback = _add_done_callback
    _native.Future.wait = _wait
    _native._collect_all = _collect_all


def _then(future: Future, function: _Function) -> Future:
    source = _source_of(future)
    if source is None or not callable(function):
        return _native_then(future, function)
    trigger, chained = _triggered(lambda: function(future))
    callback = _attach(future, source, trigger)
    return _track(chained, source._replace(completions=[callback]))


def _add_done_callback(future: Future, function: _Function) -> None:
    source = _source_of(future)
    if source is None or not callable(function):
        _native_add_done_callback(future, function)
    else:
        trigger = _native.Future([])
        _native_add_done_callback(trigger, lambda _: function(future))
        _attach(future, source, trigger)


def _wait(future: Future) -> object:
    if source := _source_of(future):
        for completion in source.completions:
            _callbacks.wait(completion)
    return _native_wait(future)


def _collect_all(futures: Sequence[Future]) -> Future:
    collected = _native_collect_all(futures)
    sources = [source for future in futures if (source := _source_of(future))]
    if not sources or len(sources) < len(futures):
        return collected
    completions = [completion for source in sources for completion in source.completions]
    scheduler = sources[-1].scheduler if all(source.scheduler for source in sources) else None
    return _track(collected, Source(completions, scheduler, sources[-1].pool))


def _attach(future: Future, source: Source, trigger: Future) -> Callback:
    """Completes `trigger` after `future`, on a worker."""
    completions, scheduler, pool = source

    def fire() -> None:
        # Another worker may still be completing the future. The callback will see its error.
        with contextlib.suppress(Exception):
            _native_wait(future)
        trigger.set_result(None)

    def start_when_ready() -> None:
        if not any(completion.listen(start_when_ready) for completion in completions):
            pool.run_throttled(callback.run)

    is_ready = all(completion.done for completion in completions)
    is_due = is_ready and (scheduler is None or scheduler.is_idle())
    callback = Callback(fire, completions, scheduler)
    if scheduler and callback.is_ordered:
        callback.register(lambda: scheduler.start_callback(callback))
    else:
        callback.register(start_when_ready)
    # torch promises that the callback of a complete future has run when `then` returns.
    if is_due and _callbacks.running.callback is None:
        callback.wait()
    return callback


def _triggered(result: Callable[[], object]) -> tuple[Future, Future]:
    """When the first future completes, the second gets what `result` returns or raises."""
    trigger = _native.Future([])
    return trigger, _native_then(trigger, lambda _: result())


def _track(future: Future, source: Source) -> Future:
    forget = functools.partial(_sources.pop, id(future))
    _sources[id(future)] = source, weakref.ref(future, forget)
    return future


def _source_of(future: Future) -> Source | None:
    entry = _sources.get(id(future))
    return entry[0] if entry else None
