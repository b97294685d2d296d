"""The functions that kept interpreters are given. One that is used again is neither packed nor sent again."""

from __future__ import annotations

import collections
import dis
import enum
import functools
import hashlib
import marshal
import os
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from ._parcels import Parcel, pack
from ._store import Store

MOST_KNOWN = 64
# A path is no shorter than this.
BRIEF_BYTES = 200
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
_ABSENT = object()


class Function:
    def __init__(self, parcel: Parcel, key: bytes | None) -> None:
        self.parcel = parcel
        # Set if an interpreter may keep it, with what calls have done to its globals.
        self.key = key
        self._uses = 0

    def use(self, store: Store) -> Parcel:
        """From its second call on, a task has only its path. Most that have one call never have another."""
        self._uses += 1
        packed = self.parcel.packed
        if self._uses == 2 and type(packed) is tuple:
            stream, *rest = packed
            if len(stream) == 1 and type(stream[0]) is bytes and len(stream[0]) > BRIEF_BYTES:
                file = store.write(stream)
                store.remove_at_close([file])
                self.parcel = Parcel(([file.path], *rest), [*self.parcel.files, file])
        return self.parcel


class Functions:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.RLock()
        # By the identities of their makeup, which is kept so that no other object gets these; or by digest.
        self._known: collections.OrderedDict[object, tuple[Function, object]] = collections.OrderedDict()
        # Of those that have large files, only the last is remembered.
        self._last_heavy: object = None

    def find(self, function: object) -> Function | None:
        """As it is now. None if it refers to futures, or to what has been put."""
        makeup: list[object] = []
        identity = tuple(map(id, makeup)) if _add_makeup(function, makeup, []) else None
        if known := self._known.get(identity):
            return known[0]
        parcel = pack(function, self._store)
        if parcel.needs:
            return None
        digest = hashlib.blake2b(marshal.dumps(parcel.packed, 2), digest_size=16).digest()
        with self._lock:
            found, _ = self._known.pop(
                digest, (Function(parcel, digest if _may_be_kept(function) else None), 0)
            )
            self._known[digest] = found, None
            if parcel.files:
                self._store.remove_at_close(parcel.files)
                if self._last_heavy != digest:
                    self._known.pop(self._last_heavy, None)
                self._last_heavy = digest
            elif identity:
                self._known[identity] = found, makeup
            while len(self._known) > MOST_KNOWN:
                self._known.popitem(last=False)
        return found


def _is_importable(thing: Any) -> bool:
    name = thing.__module__
    return (
        name != "__main__"
        and getattr(sys.modules.get(name), thing.__qualname__, None) is thing
        and not cloudpickle.list_registry_pickle_by_value()
    )


def _cells(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield _ABSENT


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names(each)]
    return (*code.co_names, *inner)


def _add_makeup(thing: Any, makeup: list[object], functions: list[object]) -> bool:
    """Adds the objects that its pickle is made from. Tells whether none of them can change in place."""
    makeup.append(thing)
    kind = type(thing)
    if kind in ATOMS or thing is _ABSENT:
        return True
    if kind is types.ModuleType:
        return sys.modules.get(thing.__name__) is thing and not cloudpickle.list_registry_pickle_by_value()
    if kind is tuple:
        return len(thing) <= MOST_KNOWN and all(_add_makeup(item, makeup, functions) for item in thing)
    if kind is not types.FunctionType:
        return (kind is types.BuiltinFunctionType or isinstance(thing, type)) and _is_importable(thing)
    if thing in functions or _is_importable(thing):
        return True
    functions.append(thing)
    makeup.append(thing.__code__)
    parts = [thing.__globals__.get(name, _ABSENT) for name in _names(thing.__code__)]
    parts += thing.__defaults__, *_cells(thing)
    return not (thing.__dict__ or thing.__kwdefaults__) and all(
        _add_makeup(part, makeup, functions) for part in parts
    )


@functools.lru_cache(maxsize=1024)
def _rebinds_cells(code: types.CodeType, cells: frozenset[str]) -> bool:
    stores = (
        each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_DEREF", "DELETE_DEREF")
    )
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return not cells.isdisjoint(stores) or any(_rebinds_cells(each, cells) for each in inner)


def _may_be_kept(thing: Any, depth: int = 4) -> bool:
    """What a call does to anything but globals, as to an argument in a `partial`, no other call may see."""
    if type(thing) is tuple:
        parts = list(thing)
    elif type(thing) is types.FunctionType:
        if thing.__closure__ and _rebinds_cells(thing.__code__, frozenset(thing.__code__.co_freevars)):
            return False
        parts = [
            thing.__defaults__,
            *(thing.__kwdefaults__ or {}).values(),
            *vars(thing).values(),
            *_cells(thing),
        ]
    else:
        stateless = (type, types.ModuleType, enum.Enum, os.PathLike)
        return type(thing) in ATOMS or type(thing) is object or isinstance(thing, stateless)
    return depth > 0 and all(each is thing or _may_be_kept(each, depth - 1) for each in parts)
