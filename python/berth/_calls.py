"""A call between `submit` and the server, and what its answer means for its future."""

from __future__ import annotations

import concurrent.futures
from typing import Any, Protocol

from ._callee.packing import Packed
from ._errors import RemoteTraceback, UsageError
from ._functions import Function
from ._future import Future, has_no_value
from ._parcels import Parcel, Shared, pack, unpack
from ._store import Store


class Unmet(Exception):
    """An argument is a future that has failed or was cancelled."""

    def __init__(self, need: concurrent.futures.Future[Any]) -> None:
        self.need = need


class Way(Protocol):
    """How calls with the same options get to the server."""

    # Whether the server keeps its calls to `max_workers`.
    is_limited: bool

    def send(self, call: Call) -> None: ...


class Call:
    __slots__ = (
        "after",
        "arguments",
        "arrivals_left",
        "awaited",
        "function",
        "future",
        "is_chunk",
        "key",
        "way",
    )

    def __init__(
        self,
        future: Future[Any],
        way: Way,
        function: Function | None,
        arguments: Parcel,
        is_chunk: bool,
        store: Store,
    ) -> None:
        self.future, self.way, self.arguments, self.is_chunk = future, way, arguments, is_chunk
        self.key = function.key if function else None
        self.function = function.use(store) if function else None
        # The futures that it waits for here, by their slots, and those that the server makes it wait for.
        self.awaited: dict[int, Future[Any]] = {}
        self.after: list[Future[Any]] = []
        self.arrivals_left = 0

    def fields(self) -> tuple[Any, ...]:
        """As `_callee.stage.Call` has them."""
        return self.key, self.function and self.function.packed, self.arguments.packed, self.is_chunk

    def fill_slots(self, store: Store, *, may_follow: bool) -> None:
        """With what is there. If it `may_follow`, that includes the folders of fresh processes' calls."""
        for position, need in enumerate(self.arguments.needs):
            if not isinstance(need, Future) or need._owner.dir != self.future._owner.dir or need.done():
                self.arguments.fill(position, parcel_of(need, store))
            elif may_follow and need.job and (parcel := need._parcel) and is_folder(parcel):
                self.arguments.fill(position, parcel)
                self.after.append(need)
            else:
                self.awaited[position] = need
        self.arguments.needs = ()


def is_folder(parcel: Parcel) -> bool:
    return type(parcel.packed) is tuple and len(parcel.packed) == 2


def parcel_of(need: Shared | concurrent.futures.Future[Any], store: Store) -> Parcel:
    """A value is packed as it is now. Its future keeps the files, so that later calls find them written."""
    if isinstance(need, Shared):
        if not need._parcel.is_whole():
            raise UsageError("an argument was put into an executor that has been shut down")
        return need._parcel
    if not need.done():
        raise UsageError("an argument is an unfinished future from elsewhere; pass its result()")
    if has_no_value(need):
        raise Unmet(need)
    parcel = pack_whole(need.result(), store)
    if parcel.files and isinstance(need, Future):
        store.remove_at_close(parcel.files)
        need._files = parcel.files
    return parcel


def pack_whole(thing: object, store: Store) -> Parcel:
    parcel = pack(thing, store)
    for position, need in enumerate(parcel.needs):
        parcel.fill(position, parcel_of(need, store))
    parcel.needs = ()
    return parcel


def error_in(packed: Packed, place: str) -> BaseException:
    summary, text, packed_error = unpack(packed)
    error: BaseException
    try:
        error = unpack(packed_error)
    except Exception:
        error = RuntimeError(f"the call raised an exception that cannot be pickled: {summary}")
    # A frozen dataclass refuses an assignment.
    object.__setattr__(error, "__cause__", RemoteTraceback(f"{place}\n{text.rstrip()}"))
    return error
