"""Python functions as tasks. Each call is a job of its own, so it can be placed and cancelled by itself."""

from __future__ import annotations

import concurrent.futures
import copy
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from . import _calls
from ._client import Client
from ._errors import ServerError, UsageError
from ._future import Future
from ._local import local
from ._options import CallOptions, File, JobOptions, is_collection, values
from ._watcher import Watcher

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

NOT_FOR_CALLS = {"script", *JobOptions.__annotations__} - set(CallOptions.__annotations__)
RANK_OPTIONS = ("ranks", "ranks_per_node", "nodes")
# At four bytes each, they fit in a job's name.
NAME_CHARACTERS = 64


class Executor(concurrent.futures.Executor):
    """Runs each call in a new Python process, in its own place.

    Without a `client` it has a `local()` instance of its own. `options` hold for every call. Functions,
    arguments and values pass through files in `scratch`, else in the state folder, which all nodes must see.
    """

    def __init__(
        self, client: Client | None = None, *, scratch: File | None = None, **options: Unpack[CallOptions]
    ) -> None:
        if not isinstance(client, (Client, type(None))) or "max_workers" in options:
            raise TypeError("an Executor takes a berth.Client and no max_workers: it runs what has room")
        self._options = _laid_over({}, options)
        self._parent: Executor | None = None
        self._watcher = Watcher(client or local(), owns_client=client is None)
        weakref.finalize(self, self._watcher.close).atexit = False
        self._scratch = os.path.abspath(self.client.dir / "calls" if scratch is None else scratch)

    @property
    def client(self) -> Client:
        return self._watcher.client

    def options(self, **options: Unpack[CallOptions]) -> Executor:
        """The same executor, with these options laid over its own: `pool.options(gpus=1).submit(f)`.

        A call with ranks runs the function in every rank, and its value is the list of theirs.
        """
        view = copy.copy(self)
        # The first one closes the watcher when nothing refers to it any more.
        view._parent, view._options = self._parent or self, _laid_over(self._options, options)
        return view

    # Any argument may be a future in place of its value, which a `ParamSpec` cannot say.
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queues `fn(*args, **kwargs)`. Futures among the arguments, at any depth, become their values."""
        future: Future[T] | None = None
        self._watcher.admit()
        try:
            os.makedirs(self._scratch, mode=0o700, exist_ok=True)
            future = Future(
                dir=str(self.client.dir),
                folder=tempfile.mkdtemp(prefix="call-", dir=self._scratch),
                has_ranks=any(self._options.get(key) for key in RANK_OPTIONS),
                on_cancel=self._watcher.cancel,
            )
            self._queue(future, fn, args, kwargs)
            return future
        finally:
            # After Ctrl-C a job may be queued that we know nothing of. Without its files, it runs nothing.
            self._watcher.arrived(future)

    def _queue(self, future: Future[T], fn: Callable[..., T], args: object, kwargs: object) -> None:
        try:
            command = _calls.write(future, (fn, args, kwargs))
        except _calls.Unmet as unmet:
            return future._inherit(unmet.need)
        except (UsageError, OSError):
            raise
        except Exception as error:
            # As in a process pool, what cannot be pickled fails only its own future.
            return future._fail(error)
        options = {"name": _name_of(fn), **self._options}
        options["after"] = [*options.get("after", []), *(need.job for need in future._needs)]
        try:
            future.job = self.client._submit(command, None, options)
        except ServerError as error:
            raise concurrent.futures.BrokenExecutor(str(error)) from error

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **more: Any,
    ) -> Iterator[T]:
        """As for any executor. Each process makes `chunksize` calls, which pays if they are brief."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **more)

        def call_each(chunk: list[tuple[Any, ...]]) -> list[T]:
            return [fn(*arguments) for arguments in chunk]

        call_each.__name__ = _name_of(fn)
        calls = zip(*iterables)
        chunks = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        results: Iterator[Any] = super().map(call_each, chunks, timeout=timeout, **more)
        if any(self._options.get(key) for key in RANK_OPTIONS):
            results = (map(list, zip(*ranks)) for ranks in results)
        return (value for chunk in results for value in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any executor. Ctrl-C while it waits cancels all calls, also running ones."""
        self._watcher.shut_down(wait=wait, cancel_waiting=cancel_futures)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._watcher.abort()
        else:
            self.shutdown()


def _name_of(function: object) -> str:
    # A `functools.partial` has its function there.
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))[:NAME_CHARACTERS]


def _laid_over(base: dict[str, Any], options: CallOptions) -> dict[str, Any]:
    """As on the command line, options that can be repeated add up."""
    laid = dict(base)
    for key, value in options.items():
        if key in NOT_FOR_CALLS:
            raise UsageError(f"a call is one task that runs a function, so it takes no `{key}`")
        if key in ("after", "after_any", "env", "resource", "launcher_arg", "template"):
            laid[key] = [*base.get(key, []), *([] if value is None else values(key, value))]
        else:
            # They are used again for every call, and a generator could be read only once.
            laid[key] = values(key, value) if is_collection(value) else value
    return laid
