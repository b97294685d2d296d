"""The future of one call."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from ._fingerprint import Keyed
from ._job import Job
from ._parcels import Parcel
from ._task import Task

T = TypeVar("T")


class Carrier(Protocol):
    """What has taken a call to the server, and gives its future the outcome."""

    def withdraw(self, futures: Sequence[Future[Any]]) -> None:
        """Cancels those that have not started, which then never do."""

    def end(self, futures: Sequence[Future[Any]]) -> None:
        """Has them ended wherever they are, and does not wait for that."""

    def task_of(self, future: Future[Any]) -> Task | None: ...


class Owner(Protocol):
    dir: str
    was_interrupted: bool

    def retire(self, future: Future[Any]) -> None: ...


class Future(concurrent.futures.Future[T], Keyed):
    """As an argument of a later call, it stands for its value, and that call starts only after this one."""

    job: Job | None = None
    """The job that runs the call, with `reuse` among others. `None` until it has gone to the server."""

    # Once it is on its way, with its index in the job and the call's files.
    _carrier: Carrier | None = None
    _index = 0
    _cargo: Any = None
    # Its value as later calls can be given it. That of a fresh process is known ahead: it is the call's
    # folder.
    _parcel: Parcel | None = None
    # Those of its value, once it has been passed on.
    _files: object = None
    # At most one of these is ever set.
    _is_taken = _is_withdrawn = False
    # What has been written and read for it.
    _bytes = 0

    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self._owner, self._lock = owner, threading.Lock()

    @property
    def task(self) -> Task | None:
        """The call's task as it is now, if it has one. `future.task.cancel()` ends a running call."""
        return self._carrier.task_of(self) if self._carrier else None

    def cancel(self) -> bool:
        """If it returns `True`, the function never runs. To end a running call, use `Executor.cancel`."""
        withdraw([self])
        return self._is_withdrawn and super().cancel()

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        except KeyboardInterrupt as error:
            self._owner.was_interrupted |= error is not self._exception
            raise
        finally:
            # Its exception refers to this frame.
            del self

    def _board(self, carrier: Carrier, index: int = 0) -> bool:
        """Tells whether it is still wanted. From then on the carrier retires it."""
        with self._lock:
            if not (self._is_withdrawn or self._is_taken):
                self._index, self._carrier = index, carrier
            return self._carrier is carrier

    def _withdraw(self, is_in_time: Callable[[Future[T]], bool] = lambda _: True) -> bool:
        """Cancels it, unless it has started. Tells whether it is cancelled."""
        with self._lock:
            is_first = not (self._is_taken or self._is_withdrawn) and is_in_time(self)
            self._is_withdrawn |= is_first
        if is_first:
            try:
                super().cancel()
            finally:
                # Only this wakes `wait` and `as_completed`.
                self.set_running_or_notify_cancel()
                if not self._carrier:
                    self._owner.retire(self)
        return self._is_withdrawn

    def _take(self) -> bool:
        """Marks it as running, and tells whether the outcome is ours to set."""
        with self._lock:
            if not (self._is_taken or self._is_withdrawn):
                self._is_taken = self.set_running_or_notify_cancel()
            return self._is_taken

    def _succeed(self, value: T) -> None:
        # An executor that has broken has given it an outcome already.
        try:
            if self._take():
                self.set_result(value)
        except concurrent.futures.InvalidStateError:
            pass

    def _fail(self, error: BaseException) -> None:
        try:
            if self._take():
                self.set_exception(error)
        except concurrent.futures.InvalidStateError:
            pass

    def _give_up(self) -> None:
        """Cancels it, or else says that it was ended on its way."""
        if not self._withdraw():
            self._fail(concurrent.futures.CancelledError())

    def _inherit(self, need: concurrent.futures.Future[Any]) -> None:
        """Ends as a future that it needs has, which has no value."""
        error = None if need.cancelled() else need.exception()
        if error is None:
            self._give_up()
        else:
            self._fail(error)


def has_no_value(future: concurrent.futures.Future[Any]) -> bool:
    return future.done() and (future.cancelled() or future.exception() is not None)


def by_carrier(futures: Sequence[Future[Any]]) -> dict[Carrier, list[Future[Any]]]:
    groups: dict[Carrier, list[Future[Any]]] = {}
    for future in futures:
        if future._carrier and not future.done():
            groups.setdefault(future._carrier, []).append(future)
    return groups


def _is_here(future: Future[Any]) -> bool:
    return not future._carrier


def withdraw(futures: Sequence[Future[Any]]) -> None:
    """Cancels those that have not started. The newest go first, so that none starts in another's place."""
    waiting = [each for each in reversed(futures) if not (each._is_taken or each._withdraw(_is_here))]
    for carrier, group in by_carrier(waiting).items():
        carrier.withdraw(group)


def end(futures: Sequence[Future[Any]]) -> None:
    """The same, and has the others ended."""
    withdraw(futures)
    for carrier, group in by_carrier(futures).items():
        carrier.end(group)
