"""Importing this gives joblib, and with it scikit-learn, a backend named `berth`.

    with joblib.parallel_config(backend="berth", cores=4):
        search.fit(X, y)

It takes `executor=` or `client=`, and the options of a call. With neither, calls run on a local instance
that is started on first use and ends with Python.
"""

from __future__ import annotations

import collections
import concurrent.futures
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, FallbackToBackend, ParallelBackendBase, ThreadingBackend

from ._client import Client
from ._errors import Error, UsageError
from ._executor import Executor
from ._options import CallOptions

__all__: list[str] = []

# About a megabyte. Below that, sending an array again costs less than a file.
LARGE_ELEMENTS = 100_000
# Their containers tell their number of elements as `size`.
ARRAY_PACKAGES = ("numpy", "pandas", "scipy")

Outcome = concurrent.futures.Future[Any]
# joblib's callback for one batch. It takes the outcome, and submits the next batch.
Report = Callable[[Outcome], None]


class BerthBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True
    # scikit-learn's `n_jobs=None` means this.
    default_n_jobs = -1

    def __init__(self, nesting_level: int | None, executor: Executor | None, options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._executor, self._options = executor, options
        self.parallel: Any = None

    def _pool(self) -> Executor:
        return (self._executor or _default.executor()).options(**self._options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs is not None and n_jobs >= 0:
            return _counted(n_jobs, 0)
        # With 1, joblib would call the functions in this process, which lacks the place that they ask for.
        return max(_counted(n_jobs or -1, self._pool()._max_workers), 2)

    def configure(self, n_jobs: int = -1, parallel: Any = None, **keywords: Any) -> int:
        if self.parallel is not None:
            return self.effective_n_jobs(n_jobs)
        # joblib shares one backend in a `with` block, and does not say whose batches to abort. So each
        # `Parallel` gets its own, with the keywords that it was given itself.
        given = {
            key: keywords[key]
            for key in keywords.keys() & {"client", "executor", *CallOptions.__annotations__}
        }
        if "client" not in given:
            given.setdefault("executor", self._executor)
        own = _backend(nesting_level=self.nesting_level, **{**self._options, **given})
        # Without a cycle, the executor for a `client` ends with the `with` block.
        own.parallel = weakref.proxy(parallel)
        raise FallbackToBackend(own)

    def start_call(self) -> None:
        # A `Parallel` that was aborted keeps its unsent batches, and would mix them into these results.
        self.parallel._ready_batches = queue.Queue()
        pool, n_jobs = self._pool(), self.parallel.n_jobs
        self._run = _Run(pool, None if n_jobs == -1 else _counted(n_jobs, pool._max_workers))

    def submit(self, func: Any, callback: Report) -> None:
        self._run.add(func, callback)

    # Its name before joblib 1.5.
    apply_async = submit

    def retrieve_result_callback(self, out: Outcome) -> list[Any]:
        if not isinstance(values := out.result(), tuple):
            raise UsageError("joblib takes one value from a call, so its calls cannot have ranks")
        return list(values)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._run.end()

    def stop_call(self) -> None:
        self._run.end()

    def terminate(self) -> None:
        self.reset_batch_stats()

    def get_nested_backend(self) -> tuple[Any, None]:
        return _InPlace(nesting_level=self.nesting_level + 1), None


class _InPlace(ThreadingBackend):  # type: ignore[misc]
    """For a `Parallel` inside a call: threads, of which `n_jobs=-1` is one for each of the call's CPUs."""

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return _counted(1 if n_jobs is None else n_jobs, len(os.environ.get("BERTH_CPUS", "").split(",")))


def _counted(n_jobs: int, slots: int) -> int:
    """In joblib, -1 is all, -2 all but one, and so on."""
    if n_jobs == 0:
        raise ValueError("n_jobs must not be 0")
    return n_jobs if n_jobs > 0 else max(slots + 1 + n_jobs, 1)


class _Run:
    """The batches of one call of a `Parallel`.

    A thread of its own submits them and reports their outcomes. A report runs the user's generator, which
    must not hold up the executor's thread.
    """

    def __init__(self, pool: Executor, limit: int | None) -> None:
        """joblib hands over more batches than `n_jobs`, so it is for us to keep to that `limit`."""
        self._pool, self._limit, self._arrays = pool, limit, _Arrays(pool)
        self._waiting: collections.deque[tuple[Any, Report]] = collections.deque()
        self._under_way: dict[Any, Report] = {}
        # Outcomes, or just a nudge.
        self._inbox: queue.SimpleQueue[Outcome | None] = queue.SimpleQueue()
        self._has_ended = False
        threading.Thread(target=self._serve, name="berth-joblib", daemon=True).start()

    def add(self, batch: Any, report: Report) -> None:
        self._waiting.append((batch, report))
        self._inbox.put(None)

    def end(self) -> None:
        """Ends the batches that are still under way."""
        if not self._has_ended:
            self._has_ended = True
            self._inbox.put(None)
            self._cancel(list(self._under_way))

    def _cancel(self, outcomes: list[Any]) -> None:
        if unfinished := [outcome for outcome in outcomes if not outcome.done()]:
            self._pool.cancel(unfinished)

    def _serve(self) -> None:
        while not self._has_ended:
            has_room = self._limit is None or len(self._under_way) < self._limit
            # Outcomes go first, so that after an error nothing more is sent.
            if self._waiting and has_room and self._inbox.empty():
                batch, report = self._waiting.popleft()
                outcome = self._submit(batch)
                self._under_way[outcome] = report
                outcome.add_done_callback(self._inbox.put)
            elif (done := self._inbox.get()) and not self._has_ended:
                self._report(done)
        # `end` has missed one that was just being submitted.
        self._cancel(list(self._under_way))
        self._under_way.clear()
        self._waiting.clear()
        self._arrays.clear()

    def _submit(self, batch: Any) -> Outcome:
        try:
            stand_in = self._arrays.stand_in
            batch.items = [
                (function, tuple(map(stand_in, args)), {key: stand_in(each) for key, each in kwargs.items()})
                for function, args, kwargs in batch.items
            ]
            return self._pool.submit(joblib_batch, batch)
        except BaseException as error:
            # Raised in this thread, it would leave joblib waiting for ever.
            failed: Outcome = concurrent.futures.Future()
            failed.set_exception(error)
            return failed

    def _report(self, outcome: Outcome) -> None:
        self._under_way.pop(outcome)(outcome)


def joblib_batch(batch: Callable[[], list[Any]]) -> tuple[Any, ...]:
    """Gives a tuple, which cannot be taken for the list that a call with ranks gives."""
    return tuple(batch())


class _Arrays:
    """Shares each large argument once. To find it equal, the executor would read it for every batch."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        # By `id`. An entry goes with its array, before another can get that id.
        self._shared: dict[int, tuple[weakref.ref[Any], object]] = {}

    def stand_in(self, argument: Any) -> object:
        kind = type(argument)
        if str(kind.__module__).partition(".")[0] not in ARRAY_PACKAGES:
            return argument
        size = getattr(argument, "size", None)
        sent = self._share(argument) if isinstance(size, int) and size >= LARGE_ELEMENTS else argument
        return _ReadOnly(sent) if kind.__name__ == "memmap" and argument.mode in ("r+", "w+") else sent

    def _share(self, array: object) -> object:
        shared, key = self._shared, id(array)
        if key not in shared:
            try:
                watch = weakref.ref(array, lambda _: shared.pop(key, None))
            except TypeError:
                return array
            shared[key] = watch, self._pool.put(array)
        return shared[key][1]

    def clear(self) -> None:
        self._shared.clear()


class _ReadOnly:
    """With joblib's own processes, writing to a `numpy.memmap` changes its file. Here it would be lost."""

    def __init__(self, array: object) -> None:
        self._array = array

    def __reduce__(self) -> tuple[object, ...]:
        return _read_only, (self._array,)


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


class _Default:
    """The executor of those who name none. One that has lost its workers is replaced."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._executor: Executor | None = None

    def executor(self) -> Executor:
        with self._lock:
            if self._executor is None or _has_stopped(self._executor):
                self._executor = Executor(reuse=True)
            return self._executor


def _has_stopped(executor: Executor) -> bool:
    try:
        return not executor.client._link.ask("workers")
    except Error:
        return True


_default = _Default()


def _backend(
    nesting_level: int | None = None,
    executor: Executor | None = None,
    client: Client | None = None,
    **options: Any,
) -> Any:
    if not isinstance(executor, (Executor, type(None))) or not isinstance(client, (Client, type(None))):
        raise TypeError("`executor` takes a berth.Executor, and `client` a berth.Client")
    if executor and client:
        raise UsageError("give only one of executor and client")
    if client:
        executor = Executor(client, reuse=True)
    # Only a call's process has that module. An instance started there would outlast the call and its place.
    if executor is None and "_berth_callee" in sys.modules:
        return _InPlace(nesting_level=nesting_level)
    return BerthBackend(nesting_level, executor, options)


joblib.register_parallel_backend("berth", _backend)
