"""Calls in fresh processes. Each is a job of its own, and one thread follows them all.

`_callee.fresh` describes a call's folder.
"""

from __future__ import annotations

import marshal
import os
import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from ._callee import answers, fresh, packing
from ._calls import Call
from ._errors import CallError, ServerError, UsageError
from ._events import POLL_S, Listener, rest
from ._future import Future, has_no_value
from ._job import Job
from ._link import as_bytes
from ._options import State
from ._parcels import Parcel
from ._pool import Pool
from ._printer import Printer
from ._surroundings import Surroundings
from ._task import FINAL, Task

RANK_OPTIONS = ("ranks", "ranks_per_node", "nodes")


def has_ranks(options: dict[str, Any]) -> bool:
    return any(options.get(key) for key in RANK_OPTIONS)


class FreshWay:
    is_limited = False

    def __init__(self, watcher: Watcher, surroundings: Surroundings, options: dict[str, Any]) -> None:
        self._watcher, self._surroundings, self._options = watcher, surroundings, options
        watcher.start()

    def send(self, call: Call) -> None:
        self._watcher.send(call, self._surroundings, self._options)


class _Cargo:
    """What is kept of a call while its job is unfinished."""

    def __init__(self, call: Call, surroundings: Surroundings, folder: Parcel, printer: Printer) -> None:
        self.files = call.arguments.files, surroundings
        self.after, self.folder, self.printer = call.after, folder, printer
        self.path: str = folder.packed[0]
        self.output_cursors = [(0, 0), (0, 0)]


class Watcher:
    def __init__(self, pool: Pool, *, has_live_output: bool) -> None:
        self._pool, self._link, self._has_live_output = pool, pool.client._link, has_live_output
        self._pending: dict[int, tuple[Job, Future[Any], _Cargo]] = {}
        # Ids of jobs to cancel, or just a nudge.
        self._inbox: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_over = False
        pool.at_end.append(self._stop)

    def start(self) -> None:
        with self._lock:
            self._thread = self._thread or self._pool.start_thread(self._follow)

    def _stop(self) -> None:
        self._is_over = True
        self._inbox.put(None)
        if self._thread:
            self._thread.join()

    def send(self, call: Call, surroundings: Surroundings, options: dict[str, Any]) -> None:
        future, folder, ranks = call.future, self._pool.store.new_folder(), has_ranks(options)
        printer = Printer(is_live=self._has_live_output)
        cargo = _Cargo(call, surroundings, Parcel((folder.path, ranks), [folder]), printer)
        try:
            packing.write_new(
                f"{folder.path}/{fresh.WAITING}",
                [marshal.dumps((surroundings.setup(options), call.fields()))],
            )
            future._cargo = cargo
            if not future._board(self):
                folder.remove()
                return
            after = [*options.get("after", []), *(need.job for need in call.after)]
            words = ["fresh", folder.path, *["ranks"] * ranks]
            invocation = surroundings.invocation({**options, "after": after}, words)
            job = self._pool.client._job_of(self._link.ask("submit", invocation=invocation, streams=False))
        except BaseException as error:
            # After Ctrl-C a job may be queued that we know nothing of. Without its files, it runs nothing.
            folder.remove()
            if isinstance(error, ServerError):
                raise BrokenProcessPool(str(error)) from error
            raise
        future._parcel, future.job = cargo.folder, job
        self._pending[job.id] = job, future, cargo
        self._inbox.put(job.id if future.done() else None)

    def withdraw(self, futures: Sequence[Future[Any]]) -> None:
        for future in futures:
            if future._withdraw(_remove_waiting):
                self.end([future])
            else:
                future._take()

    def end(self, futures: Sequence[Future[Any]]) -> None:
        for future in futures:
            if future.job:
                self._inbox.put(future.job.id)

    def task_of(self, future: Future[Any]) -> Task | None:
        return next(future.job.tasks()) if future.job else None

    def _follow(self) -> None:
        with self._link.listen(lambda job, _: job in self._pending, self._inbox) as listener:
            listener.hears_output = self._has_live_output
            has_undecided = False
            while not self._is_over:
                has_undecided = self._turn(listener, has_undecided)
            # Those of an executor that has broken.
            self._inbox.put(None)
            self._cancel(listener.wait())
            self._pending.clear()

    def _cancel(self, messages: list[int | None]) -> None:
        if jobs := [job for job in messages if job]:
            self._link.ask("cancel", jobs=jobs)

    def _turn(self, listener: Listener, has_undecided: bool) -> bool:
        """Tells whether an ended call still lacks its outcome."""
        # No event tells when another executor has given a future its outcome.
        self._cancel(listener.wait(POLL_S if has_undecided else None))
        if not (ids := list(self._pending)):
            return False
        began = time.monotonic()
        states = dict(self._link.ask("states", jobs=ids))
        look_s = time.monotonic() - began
        are_undecided = [self._review(id, states.get(id)) for id in ids]
        if self._pending:
            rest(look_s)
        return any(are_undecided)

    def _review(self, id: int, state: State | None) -> bool:
        """A forgotten job has no state."""
        job, future, cargo = self._pending[id]
        if state == "running":
            future._take()
            if self._has_live_output:
                self._print(job, cargo)
        elif state in (*FINAL, None):
            if not (future.done() or self._conclude(future, job, state, cargo)):
                return True
            if future._parcel is cargo.folder:
                future._parcel = None
            del self._pending[id], cargo
            self._pool.retire(future)
        return False

    def _print(self, job: Job, cargo: _Cargo) -> None:
        for is_stderr in False, True:
            page: dict[str, Any] = {"has_more": True, "cursor": cargo.output_cursors[is_stderr]}
            while page["has_more"]:
                page = self._link.ask("output", what=str(job.id), stderr=is_stderr, cursor=page["cursor"])
                cargo.printer.feed(is_stderr, as_bytes(page["bytes"]))
            cargo.output_cursors[is_stderr] = page["cursor"]

    def _conclude(self, future: Future[Any], job: Job, state: State | None, cargo: _Cargo) -> bool:
        """Gives the future its outcome, unless that is not known yet."""
        try:
            if state == "skipped":
                if culprit := next(filter(has_no_value, cargo.after), None):
                    future._inherit(culprit)
                elif all(need.done() for need in cargo.after):
                    future._fail(CallError(job.why()))
                return future.done()
            self._print(job, cargo)
            cargo.printer.end()
            if state == "cancelled":
                future._give_up()
            elif state == "failed":
                self._fail(future, job, cargo)
        except UsageError:
            # Only a job that has been forgotten is refused. Its files may still tell.
            pass
        if future.done():
            return True
        if os.path.exists(packing.value_file(cargo.path, 0)):
            self._pool.conclude(future, answers.VALUE, cargo.folder.packed, "", cargo.folder.files)
        else:
            future._fail(CallError(f"the call in job {job.id} has ended without a value"))
        return True

    def _fail(self, future: Future[Any], job: Job, cargo: _Cargo) -> None:
        task = next(job.tasks())
        path = fresh.error_file(cargo.path, task.attempts)
        # What its handler of TERM raised at the time limit is not the cause.
        if task.outcome in ("exited", "signalled") and os.path.exists(path):
            kind, packed = packing.load(path)
            self._pool.conclude(future, kind, packed, f"in job {job.id} on {task.host}", [])
        else:
            future._fail(CallError(job.why()))


def _remove_waiting(future: Future[Any]) -> bool:
    """Tells whether that was in time, so that no process can begin the call."""
    try:
        if cargo := future._cargo:
            os.unlink(f"{cargo.path}/{fresh.WAITING}")
    except FileNotFoundError:
        return False
    return True
