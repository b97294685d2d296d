"""Python functions as tasks."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import functools
import itertools
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any, TypeVar

from . import _future
from ._cache import Cache
from ._calls import Call, Unmet, Way, pack_whole
from ._client import Client
from ._errors import Error, UsageError
from ._fingerprint import fingerprint
from ._functions import Function, Functions
from ._future import Future
from ._keywords import check, in_keywords, laid_over
from ._link import as_text
from ._local import local
from ._map import Map
from ._options import CallOptions, File, State, flags
from ._parcels import Shared, pack
from ._pool import Pool
from ._progress import counts_html
from ._store import Store
from ._watcher import RANK_OPTIONS, has_ranks
from ._ways import Ways

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

# Those that can change what a call returns, and not only where and when it runs.
VALUE_OPTIONS = (*RANK_OPTIONS, "env", "export", "cwd", "stdin", "template", "before", "setup")


class Executor(concurrent.futures.Executor):
    """Runs each call in its own place: in a new Python process, or with `reuse` in one that is kept.

    Without a `client` it has a `local()` instance of its own. `options` hold for every call. What is large
    passes through files in `scratch`, else in the state folder, which all nodes must see. With `cache`,
    values are kept in that folder, and a later run gets them back. With `live_output`, what calls print is
    printed as it comes. The other arguments are those of a `ProcessPoolExecutor`.
    """

    def __init__(
        self,
        client: Client | int | None = None,
        *,
        reuse: bool = False,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        cache: File | None = None,
        live_output: bool = False,
        scratch: File | None = None,
        **options: Unpack[CallOptions],
    ) -> None:
        if isinstance(client, int) and max_workers is None:
            client, max_workers = None, client
        if not isinstance(client, (Client, type(None))):
            raise TypeError(f"an Executor takes a berth.Client or max_workers first, not {client!r}")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        max_workers = _count("max_workers", max_workers)
        max_tasks_per_child = _count("max_tasks_per_child", max_tasks_per_child)
        self._set_options(laid_over({}, options))
        with contextlib.ExitStack() as undo:
            kept = (
                None
                if cache is None
                else undo.enter_context(contextlib.closing(Cache(os.path.abspath(cache))))
            )
            used = client or undo.enter_context(local())
            check(used._link, self._flags)
            store = Store(os.path.abspath(used.dir / "calls" if scratch is None else scratch))
            self._pool = Pool(used, store, kept, owns_client=client is None, max_workers=max_workers)
            undo.pop_all()
        self._ways = Ways(
            self._pool,
            reuse=reuse,
            initializer=initializer and (initializer, tuple(initargs)),
            max_tasks_per_child=max_tasks_per_child,
            has_live_output=live_output,
        )
        self._functions = Functions(store)
        self._parent: Executor | None = None
        weakref.finalize(self, self._pool.close).atexit = False

    def _set_options(self, options: dict[str, Any]) -> None:
        # Calls take no defaults: one such as `ranks` would change what they return.
        options = {**options, "profile": "none"}
        self._options, self._flags = options, tuple(flags(options))

    @property
    def client(self) -> Client:
        return self._pool.client

    @property
    def counts(self) -> dict[State, int]:
        """How many of its calls are in each state."""
        return self._pool.counts()

    @property
    def _max_workers(self) -> int:
        """Dask and others keep so many calls under way."""
        slots = 0
        with contextlib.suppress(Error):
            slots = self.client._link.ask("slots", words=[as_text(flag) for flag in self._flags])
        return max(self._pool.max_workers or slots, 1)

    def _repr_html_(self) -> str:
        return counts_html("Calls", {str(state): count for state, count in self.counts.items()})

    def options(self, **options: Unpack[CallOptions]) -> Executor:
        """The same executor, with these options laid over its own: `pool.options(gpus=1).submit(f)`.

        A call with ranks runs the function in every rank, and its value is the list of theirs.
        """
        view = copy.copy(self)
        # The first one closes the pool when nothing refers to it any more.
        view._parent = self._parent or self
        view._set_options(laid_over(self._options, options))
        check(self.client._link, view._flags)
        return view

    def put(self, thing: object) -> Shared:
        """Writes it once, as it is now, for any number of calls. Each gets it in the place of the result.

        The calls on a node share the memory of its large arrays, and none sees what another changes.
        """
        self._pool.check_open()
        try:
            parcel = pack_whole(thing, self._pool.store)
        except Unmet as unmet:
            raise UsageError("a future in it has no value") from unmet
        self._pool.store.remove_at_close(parcel.files)
        return Shared(parcel, fingerprint(thing) if self._pool.cache else None)

    # Any argument may be a future in place of its value, which a `ParamSpec` cannot say.
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queues `fn(*args, **kwargs)`. Futures among the arguments, at any depth, become their values."""
        return self._submit(_Callee(self, fn), (args, kwargs))

    def _submit(self, callee: _Callee, arguments: object, is_chunk: bool = False) -> Future[Any]:
        pool = self._pool
        future: Future[Any] = Future(pool)
        try:
            pool.admit(future)
            if call := self._prepare(future, callee, arguments, is_chunk):
                pool.dispatch(call)
            else:
                pool.retire(future)
        except BaseException as error:
            if not future.job:
                pool.retire(future)
            if isinstance(error, UsageError):
                raise in_keywords(error) from None
            raise
        return future

    def _prepare(
        self, future: Future[Any], callee: _Callee, arguments: object, is_chunk: bool
    ) -> Call | None:
        """None if the future has its outcome already."""
        pool, store = self._pool, self._pool.store
        try:
            if pool.cache:
                future._key = pool.cache.key(callee.fingerprint, (arguments, is_chunk))
                is_found, value = pool.cache.find(future._key)
                if is_found:
                    future._succeed(value)
                    return None
            written_bytes, (way, function) = store.written_bytes, callee.way_and_function()
            parcel = pack(arguments if function else (callee.function, arguments), store)
            call = Call(future, way, function, parcel, is_chunk, store)
            if parcel.needs:
                call.fill_slots(store, may_follow=not (way.is_limited or pool.max_workers))
            future._bytes = store.written_bytes - written_bytes
            return call
        except Unmet as unmet:
            future._inherit(unmet.need)
        except (Error, OSError, concurrent.futures.BrokenExecutor):
            raise
        except Exception as error:
            # As in a process pool, what cannot be pickled fails only its own future.
            future._fail(error)
        return None

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As for any executor. Each task makes `chunksize` calls, which pays if they are brief.

        With `reuse` or `buffersize` the input is read as the values are taken, so it need not end.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        self._pool.check_open()
        callee, is_chunk = _Callee(self, fn), chunksize > 1
        # The caller may go on to change them.
        calls = zip(*(list(each) if isinstance(each, (list, set, dict)) else each for each in iterables))
        inputs: Iterator[Any] = zip(calls, itertools.repeat({}))
        if is_chunk:
            inputs = iter(lambda: list(itertools.islice(calls, chunksize)), [])
        ahead = _count("buffersize", buffersize) or (
            (lambda: self._max_workers) if self._ways.reuse else sys.maxsize
        )
        values = Map(
            self._pool,
            lambda arguments: self._submit(callee, arguments, is_chunk),
            inputs,
            is_finite=any(isinstance(each, Sized) for each in iterables),
            ahead=ahead,
        ).start(timeout)
        return _unchunked(values, has_ranks(self._options)) if is_chunk else values

    def cancel(self, futures: Iterable[Future[Any]]) -> None:
        """Cancels these calls, and has those ended that run. Their futures then raise `CancelledError`."""
        _future.end(list(futures))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any executor. Ctrl-C while it waits cancels all calls, also running ones."""
        self._pool.shut_down(wait=wait, cancel_waiting=cancel_futures)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._pool.leave(error, is_exit=isinstance(error, SystemExit))


class _Callee:
    """A function as it is at one `submit`, or at the start of a `map`."""

    def __init__(self, executor: Executor, function: Callable[..., object]) -> None:
        self._executor, self.function = executor, function
        self._found: tuple[Way, Function | None] | None = None

    def way_and_function(self) -> tuple[Way, Function | None]:
        """Without the latter, it is packed with each call's arguments."""
        if not self._found:
            executor = self._executor
            way = executor._ways.find(executor._options, executor._flags, self.function)
            self._found = way, executor._functions.find(self.function) if way.is_limited else None
        return self._found

    @functools.cached_property
    def fingerprint(self) -> bytes:
        executor = self._executor
        options = flags({key: executor._options.get(key) for key in VALUE_OPTIONS})
        return fingerprint((self.function, options, executor._ways.initializer_fingerprint()))


def _unchunked(chunks: Any, has_ranks: bool) -> Iterator[Any]:
    with contextlib.closing(chunks):
        for chunk in chunks:
            yield from map(list, zip(*chunk)) if has_ranks else chunk


def _count(name: str, value: int | None) -> int | None:
    if value is not None and not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer")
    if value is not None and value < 1:
        raise UsageError(f"{name} must be greater than 0")
    return value and operator.index(value)
