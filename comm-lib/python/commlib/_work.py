"""torch's `Work` handle for one operation."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from . import _callbacks, _futures
from ._completion import Completion
from ._scheduler import Scheduler
from ._threads import Pool


class Work(dist.Work):
    def __init__(
        self,
        completion: Completion,
        outputs: list[Tensor],
        pool: Pool,
        scheduler: Scheduler | None = None,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._completion = completion
        self._outputs = outputs
        self._pool = pool
        self._scheduler = scheduler
        self._source = source

    def wait(self, timeout: timedelta | None = None) -> bool:
        # In torch, a timeout of zero means none.
        if not _callbacks.wait(self._completion, timeout.total_seconds() if timeout else None):
            message = f"commlib: timed out after waiting {timeout} for an operation"
            raise dist.DistBackendError(message)
        self._outcome()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._completion.done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._completion.error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("commlib: only a receive has a source rank")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self._completion.start_timeout()
        source = _futures.Source([self._completion], self._scheduler, self._pool)
        future: torch.futures.Future[list[Tensor]] = _futures.create(source, self._outcome)
        return future

    def _outcome(self) -> list[Tensor]:
        if self._completion.error is not None:
            raise self._completion.error
        return self._outputs
