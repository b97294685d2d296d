"""What an executor and its `options` views share: the unfinished calls, their turns, and its shutdown."""

from __future__ import annotations

import atexit
import collections
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from typing import TYPE_CHECKING, Any

from . import _future
from ._callee import answers
from ._callee.packing import Packed
from ._calls import Call, Unmet, Way, error_in, parcel_of
from ._client import Client
from ._future import Future
from ._options import State
from ._parcels import Parcel, unpack
from ._process import log
from ._store import Store

if TYPE_CHECKING:
    from ._cache import Cache

# An exit that waits longer says why.
SILENT_WAIT_S = 1.0


class Pool:
    def __init__(
        self, client: Client, store: Store, cache: Cache | None, *, owns_client: bool, max_workers: int | None
    ) -> None:
        self.client, self.dir, self.store, self.cache = client, str(client.dir), store, cache
        self.max_workers, self.owns_client, self._pid = max_workers, owns_client, os.getpid()
        # Whether Ctrl-C has ended a wait since the last `submit`, and whether a `map` was left before its
        # end.
        self.was_interrupted = self.was_abandoned = False
        # Called before the first shutdown, and when the last call is done.
        self.before_shutdown: dict[object, Callable[[bool, bool], None]] = {}
        self.at_end: list[Callable[[], None]] = []
        # Guards the rest. Futures run users' callbacks, so none is touched while it is held.
        self._lock = threading.Lock()
        self._unfinished: dict[Future[Any], Way | None] = {}
        self._finished: collections.Counter[State] = collections.Counter()
        # The calls that wait only for their turn, and under `max_workers` how many each way has under way.
        self._turns: collections.deque[Call] = collections.deque()
        self._under_way: collections.Counter[Way] = collections.Counter()
        self._is_sending = self._is_closing = False
        self._broken_by: BaseException | None = None
        # Unlike a lock, this queue may be used by a finalizer.
        self._nudges: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._has_ended = threading.Event()
        # Those that give futures their outcomes, and so must not wait for any.
        self.threads: set[threading.Thread] = set()
        atexit.register(self._at_exit)
        self.start_thread(self._await_end)

    def start_thread(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.break_down(error)
            finally:
                self.threads.discard(thread)

        # A daemon, since Python would wait for any other before it tells us that it exits.
        thread = threading.Thread(target=run, name="berth-executor", daemon=True)
        self.threads.add(thread)
        thread.start()
        return thread

    def do_in_own_thread(self, work: Callable[[], None]) -> None:
        """Waits for it only briefly, since it may need a lock that the caller holds."""
        is_done = threading.Event()

        def do() -> None:
            work()
            is_done.set()

        if os.getpid() == self._pid and not self._has_ended.is_set():
            self._nudges.put(do)
            is_done.wait(SILENT_WAIT_S)

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("a forked process needs an executor of its own")
        if self._broken_by:
            raise self.brokenness()
        if self._is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def admit(self, future: Future[Any]) -> None:
        """`retire` must follow."""
        with self._lock:
            self.check_open()
            self._unfinished[future] = None
        self.was_interrupted = False

    def dispatch(self, call: Call) -> None:
        """Sends it now, and raises what goes wrong with that; or later, and then its future does."""
        if call.awaited:
            call.arrivals_left = len(call.awaited)
            for position, need in list(call.awaited.items()):
                need.add_done_callback(_Arrival(self, call, position))
            return
        if self.max_workers:
            with self._lock:
                if self._turns or not self._takes_turn(call):
                    self._turns.append(call)
                    return
        call.way.send(call)

    def _takes_turn(self, call: Call) -> bool:
        """The server can keep the calls of one job to `max_workers`, so these need not wait here."""
        if not self.max_workers or call.future not in self._unfinished:
            return True
        total = sum(self._under_way.values())
        if total >= self.max_workers and not (call.way.is_limited and self._under_way.get(call.way) == total):
            return False
        self._under_way[call.way] += 1
        self._unfinished[call.future] = call.way
        return True

    def _send_those_whose_turn_it_is(self) -> None:
        """A call's end can end others, all along a chain. So this is a loop, which only one thread is in."""
        with self._lock:
            if self._is_sending:
                return
            self._is_sending = True
        try:
            while call := self._next_turn():
                try:
                    for position, need in call.awaited.items():
                        call.arguments.fill(position, parcel_of(need, self.store))
                    call.way.send(call)
                except Unmet as unmet:
                    call.future._inherit(unmet.need)
                except BaseException as error:
                    call.future._fail(error)
                    if not isinstance(error, Exception):
                        raise
                finally:
                    if not call.future.job:
                        self.retire(call.future)
        except BaseException:
            self._is_sending = False
            self._nudges.put(None)
            raise

    def _next_turn(self) -> Call | None:
        with self._lock:
            self._is_sending = bool(self._turns) and self._takes_turn(self._turns[0])
            return self._turns.popleft() if self._is_sending else None

    def conclude(self, future: Future[Any], kind: int, packed: Packed, place: str, files: list[Any]) -> None:
        """Gives a future the outcome that its call has answered with."""
        try:
            if kind == answers.VALUE:
                value = unpack(packed)
            else:
                raised = error_in(packed, place)
        except Exception as error:
            future._fail(error)
            return
        if kind == answers.VALUE:
            if self.cache and future._key:
                self.cache.keep(future._key, value)
            # For the calls that wait for it.
            future._parcel = parcel = Parcel(packed, files)
            future._succeed(value)
            if future._parcel is parcel:
                future._parcel = None
        elif kind == answers.RAISED:
            future._fail(raised)
        else:
            if not self._broken_by:
                logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=raised)
            broken = RuntimeError(f"the initializer has raised {raised!r}")
            broken.__cause__ = raised
            self.break_down(broken)

    def retire(self, future: Future[Any]) -> None:
        """Once it is done and its files are needed no more, or if it was never submitted."""
        future._cargo = None
        state = _state_of(future)
        with self._lock:
            if future not in self._unfinished:
                return
            if way := self._unfinished.pop(future):
                self._under_way[way] -= 1
                if not self._under_way[way]:
                    del self._under_way[way]
            self._finished[state] += 1
            if self._is_closing and not self._unfinished:
                self._nudges.put(None)
        if self._turns:
            self._send_those_whose_turn_it_is()

    def counts(self) -> dict[State, int]:
        with self._lock:
            counts, unfinished = self._finished.copy(), list(self._unfinished)
        # Those that were refused at `submit`.
        counts["waiting"] = 0
        counts.update(map(_state_of, unfinished))
        return {state: counts[state] for state in ("waiting", "running", "succeeded", "failed", "cancelled")}

    def break_down(self, cause: BaseException) -> None:
        with self._lock:
            self._broken_by = self._broken_by or cause
            unfinished = list(self._unfinished)
            self._turns.clear()
        groups = _future.by_carrier(unfinished)
        for future in unfinished:
            future._fail(self.brokenness())
        for carrier, futures in groups.items():
            carrier.end(futures)
        for future in unfinished:
            self.retire(future)
        self._nudges.put(None)

    def brokenness(self) -> BrokenProcessPool:
        error = BrokenProcessPool(str(self._broken_by))
        error.__cause__ = self._broken_by
        return error

    def close(self) -> None:
        """It ends when the unfinished calls have."""
        self._is_closing = True
        self._nudges.put(None)

    def shut_down(
        self,
        *,
        wait: bool,
        cancel_waiting: bool = False,
        cancel_running: bool = False,
        has_failed: bool = False,
    ) -> None:
        if os.getpid() != self._pid:
            return
        try:
            try:
                while self.before_shutdown:
                    self.before_shutdown.popitem()[1](cancel_waiting, has_failed)
            finally:
                with self._lock:
                    self.close()
                    unfinished = list(self._unfinished)
            if cancel_waiting:
                (_future.end if cancel_running else _future.withdraw)(unfinished)
            if wait and threading.current_thread() not in self.threads:
                self._has_ended.wait()
        except KeyboardInterrupt:
            if not cancel_running:
                self.abort()
            raise

    def abort(self) -> None:
        """Ctrl-C does not reach the calls, as it would a pool's processes."""
        self.shut_down(wait=True, cancel_waiting=True, cancel_running=True)

    def leave(self, error: BaseException | None, *, is_exit: bool) -> None:
        """Shuts down, as fits the exception that ends a `with` block or the program."""
        if os.getpid() != self._pid:
            return
        seen: list[BaseException] = []
        while error and not any(error is each for each in seen):
            seen.append(error)
            error = error.__context__
        if (is_exit and self.was_interrupted) or any(isinstance(each, KeyboardInterrupt) for each in seen):
            self.abort()
            return
        self.shut_down(wait=False, has_failed=bool(seen))
        try:
            is_in_doubt = is_exit and (self.was_abandoned or os.isatty(2))
            if is_in_doubt and not self._has_ended.wait(SILENT_WAIT_S) and (count := len(self._unfinished)):
                log.warning("waiting for %d unfinished call%s; Ctrl-C cancels", count, "s" * (count > 1))
        except KeyboardInterrupt:
            self.abort()
            raise
        self.shut_down(wait=True)

    def _at_exit(self) -> None:
        self.leave(getattr(sys, "last_value", None), is_exit=True)

    def _await_end(self) -> None:
        try:
            while True:
                if work := self._nudges.get():
                    work()
                self._send_those_whose_turn_it_is()
                with self._lock:
                    if (self._is_closing or self._broken_by) and not self._unfinished:
                        break
            for end in self.at_end:
                end()
        finally:
            try:
                self.store.close()
                if self.cache:
                    self.cache.close()
                if self.owns_client:
                    self.client.close()
            finally:
                atexit.unregister(self._at_exit)
                self._has_ended.set()

    def arrive(self, call: Call, position: int, need: Future[Any]) -> None:
        """A future that the call waits for is done."""
        has_failed, parcel = _future.has_no_value(need), need._parcel
        with self._lock:
            if not call.arrivals_left:
                return
            call.arrivals_left -= 1
            if has_failed:
                call.awaited, call.arrivals_left = {position: need}, 0
            elif parcel and parcel.is_whole():
                call.arguments.fill(position, parcel)
                del call.awaited[position]
            if call.arrivals_left:
                return
            self._turns.append(call)
        self._send_those_whose_turn_it_is()


class _Arrival:
    """A future keeps its callbacks, and must not keep the files of a call by that."""

    def __init__(self, pool: Pool, call: Call, position: int) -> None:
        self._waiting = [(pool, call, position)]

    def __call__(self, need: Any) -> None:
        pool, call, position = self._waiting.pop()
        pool.arrive(call, position, need)


def _state_of(future: Future[Any]) -> State:
    """Without its lock, which would be taken three times for every call."""
    if future._is_withdrawn:
        return "cancelled"
    if future._state != "FINISHED":
        return "running" if future._is_taken else "waiting"
    if isinstance(future._exception, CancelledError):
        return "cancelled"
    return "succeeded" if future._exception is None else "failed"
