"""The thread that follows an executor's calls, and gives each future its outcome."""

from __future__ import annotations

import atexit
import os
import queue
import sys
import threading
import time
from concurrent.futures import BrokenExecutor
from typing import Any

from . import _calls, _runner
from ._client import Client
from ._errors import CallError, UsageError
from ._events import POLL_S, Listener, rest
from ._future import Future, has_no_value
from ._job import Job
from ._options import State
from ._task import FINAL


class Watcher:
    def __init__(self, client: Client, *, owns_client: bool) -> None:
        self.client, self._owns_client = client, owns_client
        self._pid = os.getpid()
        # Guards the next three. Futures run users' callbacks, so none is touched while it is held.
        self._lock = threading.Lock()
        self._pending: dict[Job, Future[Any]] = {}
        # Calls that were let in and are not yet among the pending.
        self._arriving = 0
        self._broken_by: BaseException | None = None
        self._is_closing = False
        # Jobs to cancel, or just a nudge. Unlike a lock, this queue may be used by a finalizer.
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._has_ended = threading.Event()
        # A daemon, since Python would wait for any other before it tells us that it exits.
        self._thread = threading.Thread(target=self._run, name="berth-executor", daemon=True)
        atexit.register(self._at_exit)
        self._thread.start()

    def admit(self) -> None:
        """`arrived` must follow."""
        if os.getpid() != self._pid:
            raise RuntimeError("a forked process needs an executor of its own")
        with self._lock:
            if self._broken_by:
                raise self._brokenness()
            if self._is_closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._arriving += 1

    def arrived(self, future: Future[Any] | None) -> None:
        """With its future, if that has a job to follow."""
        with self._lock:
            self._arriving -= 1
            is_followed = future and future.job and not self._broken_by
            if future and future.job and is_followed:
                self._pending[future.job] = future
        self._inbox.put(None)
        if future and not is_followed:
            if future.job:
                future._fail(self._brokenness())
            future._retire()

    def cancel(self, job: Job) -> None:
        self._inbox.put(job)

    def close(self) -> None:
        """It ends when the pending calls have."""
        self._is_closing = True
        self._inbox.put(None)

    def shut_down(self, *, wait: bool, cancel_waiting: bool = False, cancel_running: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self.close()
            pending = list(self._pending.items())
        # The newest first, so that none starts in the place of one that was just cancelled.
        for job, future in reversed(pending if cancel_waiting else []):
            if not future.cancel() and cancel_running:
                self.cancel(job)
        if wait and threading.current_thread() is not self._thread:
            try:
                self._has_ended.wait()
            except KeyboardInterrupt:
                if not cancel_running:
                    self.abort()
                raise

    def abort(self) -> None:
        """Ctrl-C does not reach the calls, as it would a pool's processes."""
        self.shut_down(wait=True, cancel_waiting=True, cancel_running=True)

    def _at_exit(self) -> None:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self.abort()
        else:
            self.shut_down(wait=True)

    def _brokenness(self) -> BrokenExecutor:
        error = BrokenExecutor(str(self._broken_by))
        error.__cause__ = self._broken_by
        return error

    def _run(self) -> None:
        try:
            link = self.client._link
            with link.listen(lambda job, _: Job(link, job) in self._pending, self._inbox) as listener:
                self._follow(listener)
        except BaseException as error:
            with self._lock:
                self._broken_by = error
                pending, self._pending = self._pending, {}
            for future in pending.values():
                if not future.done():
                    future._fail(self._brokenness())
                future._retire()
        finally:
            try:
                if self._owns_client:
                    self.client.close()
            finally:
                atexit.unregister(self._at_exit)
                self._has_ended.set()

    def _follow(self, listener: Listener) -> None:
        has_undecided = False
        while True:
            with self._lock:
                if self._is_closing and not self._pending and not self._arriving:
                    return
            # No event tells when another executor has given a future its outcome.
            if cancelled := [job.id for job in listener.wait(POLL_S if has_undecided else None) if job]:
                self.client._link.ask("cancel", jobs=cancelled)
            has_undecided, look_s = self._look()
            if self._pending:
                rest(look_s)

    def _look(self) -> tuple[bool, float]:
        """Tells whether an ended call still lacks its outcome, and how long the server took to answer."""
        with self._lock:
            pending = list(self._pending.items())
        if not pending:
            return False, 0
        began = time.monotonic()
        states = dict(self.client._link.ask("states", jobs=[job.id for job, _ in pending]))
        look_s, has_undecided = time.monotonic() - began, False
        for job, future in pending:
            state = states.get(job.id)
            if state == "running":
                future._take()
            elif state in (*FINAL, None) and _conclude(future, job, state):
                with self._lock:
                    del self._pending[job]
                future._retire()
            elif state in FINAL:
                has_undecided = True
        return has_undecided, look_s


def _conclude(future: Future[Any], job: Job, state: State | None) -> bool:
    """Gives the future its outcome, unless that is not known yet. A forgotten job has no state."""
    if future._is_withdrawn:
        return True
    try:
        if state == "skipped":
            culprit = next(filter(has_no_value, future._needs), None)
            if culprit:
                future._inherit(culprit)
            elif all(need.done() for need in future._needs):
                future._fail(CallError(job.why()))
            return future.done()
        _calls.print_output(job)
        if state == "cancelled":
            future._give_up()
        elif state == "failed":
            future._fail(_calls.read_error(future, job))
    except UsageError:
        # Only a job that has been forgotten is refused. Its files may still tell.
        pass
    if not future.done() and future._take():
        try:
            value = _runner.read_value(future._folder, future._has_ranks)
        except FileNotFoundError:
            future.set_exception(CallError(f"the call in job {job.id} has ended without a value"))
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(value)
    return True
