"""The future of one call, and who still needs its files."""

from __future__ import annotations

import concurrent.futures
import os
import shutil
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from . import _runner
from ._job import Job

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """As an argument of a later call, it stands for its value, and that call starts only after this one."""

    job: Job | None = None
    """The job that runs the call. `None` if it failed before it could be submitted."""

    def __init__(self, dir: str, folder: str, has_ranks: bool, on_cancel: Callable[[Job], None]) -> None:
        super().__init__()
        self._dir, self._folder, self._has_ranks, self._on_cancel = dir, folder, has_ranks, on_cancel
        # The futures among its arguments, whose files it holds.
        self._needs: list[Future[Any]] = []
        self._lock = threading.Lock()
        # Its own hold, until it is done, and one for each unfinished call that needs it.
        self._holds = 1
        # At most one of these is ever set.
        self._is_taken = self._is_withdrawn = False

    def cancel(self) -> bool:
        """If it returns `True`, the function never runs. To end a running call, use `future.job.cancel()`."""
        with self._lock:
            is_first = not (self._is_taken or self._is_withdrawn)
            if is_first:
                try:
                    os.unlink(f"{self._folder}/{_runner.WAITING}")
                    self._is_withdrawn = True
                except FileNotFoundError:
                    self._is_taken = self.set_running_or_notify_cancel()
        if not self._is_withdrawn:
            return False
        try:
            return super().cancel()
        finally:
            if is_first:
                # Only this wakes `wait` and `as_completed`.
                self.set_running_or_notify_cancel()
                if self.job:
                    self._on_cancel(self.job)

    def _take(self) -> bool:
        """Marks it as running, and tells whether the outcome is ours to set."""
        with self._lock:
            if not (self._is_taken or self._is_withdrawn):
                self._is_taken = self.set_running_or_notify_cancel()
            return self._is_taken

    def _fail(self, error: BaseException) -> None:
        if self._take():
            self.set_exception(error)

    def _give_up(self) -> None:
        """Cancels it, or else says that it was ended on its way."""
        if not self.cancel():
            self._fail(concurrent.futures.CancelledError())

    def _inherit(self, need: concurrent.futures.Future[Any]) -> None:
        """Ends as a future that it needs has, which has no value."""
        error = None if need.cancelled() else need.exception()
        if error is None:
            self._give_up()
        else:
            self._fail(error)

    def _hold(self) -> bool:
        """Keeps its files, if it still has them."""
        with self._lock:
            self._holds += self._holds > 0
            return self._holds > 0

    def _let_go(self) -> None:
        with self._lock:
            self._holds -= 1
            is_last = self._holds == 0
        if is_last:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _retire(self) -> None:
        """Once it is done, or was never submitted."""
        needs, self._needs = self._needs, []
        for future in (self, *needs):
            future._let_go()


def has_no_value(future: concurrent.futures.Future[Any]) -> bool:
    return future.done() and (future.cancelled() or future.exception() is not None)
