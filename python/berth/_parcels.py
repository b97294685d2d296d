"""Packing what goes to a call, and unpacking what comes back. `_callee.packing` has the format."""

from __future__ import annotations

import concurrent.futures
import functools
import marshal
import os
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import cloudpickle

from ._callee import packing
from ._callee.packing import Packed
from ._errors import UsageError
from ._fingerprint import Keyed
from ._store import File, Store

_CACHED_FUNCTION = type(functools.cache(len))


class Parcel:
    """A packed thing, which keeps its files."""

    __slots__ = ("files", "needs", "packed")

    def __init__(self, packed: Packed, files: Sequence[File] = (), needs: Sequence[Any] = ()) -> None:
        self.packed, self.files = packed, list(files)
        # What belongs in its slots, for as long as one is empty: futures, and what has been put.
        self.needs = needs

    def fill(self, position: int, value: Parcel) -> None:
        self.packed[2][position] = value.packed
        self.files += value.files

    def is_whole(self) -> bool:
        """Its files go when their executor is shut down."""
        return all(file.remove.alive for file in self.files)


class Shared(Keyed):
    """What `Executor.put` gives. As an argument of a call, at any depth, it stands for what was put."""

    __module__ = "berth"

    def __init__(self, parcel: Parcel, key: bytes | None) -> None:
        self._parcel, self._key = parcel, key

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "what `put` gives can only be passed to calls, and with `cache` only to its executor's"
        )


# The classes that calls have been given.
_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    is_plain = True

    def begin(self) -> None:
        self.is_plain, self.has_classes = False, False
        self.needs: list[Any] = []
        self.names: dict[str, object] = {}
        self.functions: dict[str, types.FunctionType] = {}

    def reducer_override(self, thing: Any) -> Any:
        if self.is_plain:
            self.begin()
        # Newer cloudpickles drop the file's name, and with it the source lines of tracebacks.
        if isinstance(thing, types.CodeType):
            return marshal.loads, (_marshalled(thing, thing.co_filename),)
        if isinstance(thing, (concurrent.futures.Future, Shared)):
            self.needs.append(thing)
            return packing.slot, (len(self.needs) - 1,)
        if isinstance(thing, (type, types.FunctionType, _CACHED_FUNCTION)):
            return self._definition(thing)
        return NotImplemented

    def _definition(self, thing: Any) -> Any:
        name = getattr(thing, "__name__", "")
        if vars(sys.modules["__main__"]).get(name) is thing:
            self.names[name] = thing
        if isinstance(thing, _CACHED_FUNCTION):
            # Python pickles it by name, and the script is not there.
            if thing.__module__ != "__main__":
                return NotImplemented
            return packing.cached, (thing.__wrapped__, thing.cache_parameters())
        reduced = super().reducer_override(thing)
        if reduced is not NotImplemented and isinstance(thing, type):
            self.has_classes = True
            _sent_classes.add(thing)
        elif reduced is not NotImplemented:
            self.functions.setdefault(str(thing.__globals__.get("__name__")), thing)
        return reduced


@functools.lru_cache(maxsize=1024)
def _marshalled(code: types.CodeType, _file: str) -> bytes:
    """Always the same bytes, which `marshal` alone does not promise. Code of two files may compare equal."""
    return marshal.dumps(code)


def pack(thing: object, store: Store) -> Parcel:
    sink = packing.Sink()
    pickler = _Pickler(sink, 5, sink.is_in_band)
    pickler.dump(thing)
    if pickler.is_plain:
        if plain := sink.plain():
            return Parcel(plain)
        pickler.begin()
    script = dict(pickler.names), dict(pickler.functions), pickler.has_classes
    pickler.dump(script if any(script) else None)
    files: list[File] = []

    def write(parts: Sequence[Any]) -> str:
        files.append(store.write(parts))
        return files[-1].path

    return Parcel(sink.packed(write, [None] * len(pickler.needs)), files, pickler.needs)


class _Unpacker(packing.Unpacker):
    @staticmethod
    def buffer(path: str) -> Any:
        """A value must outlast its file, which a mapping does not on a network file system."""
        with open(path, "rb") as file:
            file.readinto(buffer := bytearray(os.fstat(file.fileno()).st_size))
        return buffer

    def instead_of(self, found: Any) -> Any:
        """Cloudpickle would give our own classes the copies of their methods that come back."""
        if getattr(found, "__name__", None) != "_class_setstate":
            return found
        return lambda kind, state: kind if kind in _sent_classes else found(kind, state)


unpack: Callable[[Packed], Any] = _Unpacker().unpack
