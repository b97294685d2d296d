"""`Executor.map`, which reads its input no faster than its values are taken."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from . import _future
from ._future import Future
from ._pool import Pool
from ._process import log

# So many calls are ahead of the values that have been taken: at first, and once as many have been taken. At
# 30,000 calls a second, the latter outlast several commits.
FIRST_AHEAD, MOST_AHEAD = 1024, 8192
# Fewer, if their arguments and values would take more than this.
AHEAD_BYTES = 64 << 20
# But never fewer than so many for each call that can run at once.
AHEAD_PER_SLOT = 4


class Map:
    def __init__(
        self,
        pool: Pool,
        submit: Callable[[Any], Future[Any]],
        inputs: Iterator[Any],
        *,
        is_finite: bool,
        ahead: int | Callable[[], int],
    ) -> None:
        """`ahead` is a fixed number of calls, or tells how many can run at once."""
        self._pool, self._submit, self._is_finite, self._ahead = pool, submit, is_finite, ahead
        # Another thread may shut the executor down while one reads the values.
        self._lock = threading.RLock()
        # None once it has ended.
        self._inputs: Iterator[Any] | None = inputs
        self._futures: collections.deque[Future[Any]] = collections.deque()
        self._taken = self._bytes = 0
        self._least: tuple[int, float] = 0, 0.0
        self._has_begun = self._is_cut_short = False
        self._reader: Callable[[], object] = lambda: None

    def start(self, timeout: float | None) -> Iterator[Any]:
        values = self._values(None if timeout is None else time.monotonic() + timeout)
        self._reader = weakref.ref(values)
        self._top_up()
        if self._inputs:
            self._pool.before_shutdown[self] = self._before_shutdown
        return values

    def _has_room(self) -> bool:
        count = len(self._futures)
        if isinstance(self._ahead, int):
            return count < self._ahead
        if count < min(FIRST_AHEAD + self._taken, MOST_AHEAD) and count * self._bytes < AHEAD_BYTES:
            return True
        # Workers come and go.
        if self._least[1] < time.monotonic():
            self._least = AHEAD_PER_SLOT * self._ahead(), time.monotonic() + 1
        return count < self._least[0]

    def _submit_next(self) -> bool:
        with self._lock:
            for arguments in itertools.islice(self._inputs or (), 1):
                self._futures.append(future := self._submit(arguments))
                self._note_size(future)
                return True
            self._end_input()
            return False

    def _note_size(self, future: Future[Any]) -> None:
        """Keeps about the largest of the recent ones."""
        self._bytes = max(future._bytes, self._bytes - (self._bytes >> 6))

    def _end_input(self) -> None:
        self._inputs = None
        self._pool.before_shutdown.pop(self, None)

    def _top_up(self) -> None:
        while self._inputs and self._has_room():
            self._submit_next()

    def _values(self, deadline: float | None) -> Generator[Any, None, None]:
        self._has_begun, futures = True, self._futures
        try:
            while futures:
                # A list, so that no name keeps the value alive while the reader has it.
                value = [futures[0].result(None if deadline is None else deadline - time.monotonic())]
                # Whoever has set it may hold the future a little longer.
                futures[0]._result = None
                self._note_size(futures.popleft())
                self._taken += 1
                self._top_up()
                yield value.pop()
            if self._is_cut_short:
                raise RuntimeError("the executor was shut down before this map had read all of its input")
        except KeyboardInterrupt:
            self._end_input()
            _future.end(list(futures))
            raise
        except GeneratorExit:
            # The garbage collector may have stopped this thread while it holds any of our locks.
            self._end_input()
            if futures and not sys.is_finalizing():
                self._pool.do_in_own_thread(self._abandon)
            raise
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        self._end_input()
        futures = list(self._futures)
        self._futures.clear()
        self._pool.was_abandoned |= bool(futures)
        _future.withdraw(futures)

    def _before_shutdown(self, cancels_waiting: bool, has_failed: bool) -> None:
        """As for any executor, all its calls are made, unless it may have no end and nobody expects one."""
        if cancels_waiting or ((self._has_begun or has_failed) and not self._is_finite):
            self._cut_short()
            _future.withdraw(list(self._futures))
            if not (cancels_waiting or has_failed):
                log.warning("a map was left unfinished, and the rest of its input is not read")
            return
        try:
            # Its futures tell of that.
            with contextlib.suppress(concurrent.futures.BrokenExecutor):
                while self._submit_next():
                    while not self._reader() and self._futures and not self._has_room():
                        concurrent.futures.wait([self._futures.popleft()])
        finally:
            self._cut_short()

    def _cut_short(self) -> None:
        """Unless its input has ended."""
        with self._lock:
            self._is_cut_short |= self._inputs is not None
            self._inputs = None
