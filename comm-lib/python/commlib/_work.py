"""The handle by which a caller follows one operation."""

import concurrent.futures
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ._threads import Pool

_Outcome = concurrent.futures.Future[BaseException | None]

# Shared, since a future of its own would cost a small collective a quarter of its time.
_SUCCEEDED: _Outcome = concurrent.futures.Future()
_SUCCEEDED.set_result(None)


class Work(dist.Work):
    def __init__(
        self, outputs: list[Tensor], pool: Pool, source: int | None = None, succeeded: bool = False
    ) -> None:
        super().__init__()
        self._outputs = outputs
        self._pool = pool
        self._source = source
        self._outcome: _Outcome = _SUCCEEDED if succeeded else concurrent.futures.Future()

    def finish(self, error: BaseException | None = None) -> None:
        self._outcome.set_result(error)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._outcome is _SUCCEEDED:
            return True
        try:
            # In torch, a timeout of zero means none.
            error = self._outcome.result(timeout.total_seconds() if timeout else None)
        except concurrent.futures.TimeoutError:
            message = f"commlib: timed out after waiting {timeout} for an operation"
            raise dist.DistBackendError(message) from None
        if error is not None:
            raise error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.result() if self._outcome.done() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("commlib: only a receive has a source rank")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        finished: torch.futures.Future[None] = torch.futures.Future()
        # C++ waiters such as DDP see an error raised in then(), but not one from set_exception().
        future = finished.then(lambda _: self.result())
        if self.is_completed():
            finished.set_result(None)
        else:
            # Callbacks get a thread of their own, so that they can wait for further operations.
            pool = self._pool
            self._outcome.add_done_callback(lambda _: pool.run(lambda: finished.set_result(None)))
        return future
