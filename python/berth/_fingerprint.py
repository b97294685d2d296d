"""A digest of all that can change a call's value, which is the same in the next run of a script.

A pickle will not do. It has line numbers, random ids of classes, sets in the order of this run's hashes,
and only the names of imported functions. So objects are taken apart as pickle would, and written here in a
form that is never read back. Every piece says what it is and where it ends, so no two things share a form.

Each function, class and module is written by a `_Writer` of its own, and `_join` puts these together.
"""

from __future__ import annotations

import concurrent.futures
import enum
import marshal
import pickle
import sys
import typing
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from . import _bytecode, _definitions, _sources
from ._errors import UsageError

# Among a billion calls, two share a digest of this size with a chance below 1e-20.
SIZE = 16
_PYTHON = f"{sys.implementation.name} {tuple(sys.version_info)}".encode()
_ATOMS = frozenset({type(None), bool, int, float, complex, str})
# The last version of `marshal` that writes equal atoms alike, whether or not they are shared or interned.
_PLAIN = 2
# Far deeper than pickle goes. It stops a `__reduce__` that makes new objects for ever.
_MAX_DEPTH = 100_000
# Enough to tell records in a set apart, without walking a whole graph for each of its nodes.
_SORTING_DEPTH = 4
# An array with gaps is copied in pieces of this size.
_PIECE_BYTES = 1 << 20


class Keyed:
    """As an argument, at any depth, it counts as its `_key`."""

    _key: bytes | None = None


def fingerprint(thing: object) -> bytes:
    """Raises what pickle would for something that cannot be pickled."""
    root = _Writer({})
    root.write(thing)
    return sha256(_PYTHON + (_join(root) if root.definitions else root.text)).digest()[:SIZE]


def _join(root: _Writer) -> bytes:
    """Definitions refer to each other in cycles, and a copy of one must count as the original."""
    _sources.edits()
    writers = [root]
    numbers: dict[int, int] = {}
    for writer in writers:
        for identity, (_, definition) in writer.definitions.items():
            if identity not in numbers:
                numbers[identity] = len(writers)
                writers.append(_Writer(root.arrays, is_strict=_definitions.is_of_script(definition)))
                writers[-1].write(_definitions.parts(definition))
    links = [[numbers[identity] for identity in writer.definitions] for writer in writers]
    marks = [sha256(writer.text).digest() for writer in writers]
    # Each mark takes in those it refers to, until that tells no more of them apart.
    while True:
        distinct = len(set(marks))
        marks = [sha256(b"".join([own, *(marks[n] for n in to)])).digest() for own, to in zip(marks, links)]
        if len(set(marks)) == distinct:
            return b"".join([b"J", marks[0], *sorted(set(marks))])


class _Writer:
    """Its generators write an object's own part, and yield the objects in it to be written in turn."""

    __slots__ = ("_depth", "_is_strict", "_mutables", "_seen", "arrays", "definitions", "text")

    def __init__(
        self, arrays: dict[int, tuple[bytes, object]], is_strict: bool = True, depth: int = _MAX_DEPTH
    ) -> None:
        self.text = bytearray()
        # These three go by `id`, and hold each object so that its id is not used again.
        self.arrays = arrays
        self.definitions: dict[int, tuple[int, Any]] = {}
        self._seen: dict[int, tuple[bytes, object]] = {}
        self._mutables = 0
        self._is_strict, self._depth = is_strict, depth

    def write(self, root: object) -> None:
        text, seen = self.text, self._seen
        stack: list[Iterator[Any]] = [iter((root,))]
        while stack:
            for thing in stack[-1]:
                kind = type(thing)
                if kind in _ATOMS or (kind is tuple and _ATOMS.issuperset(map(type, thing))):
                    text += marshal.dumps(thing, _PLAIN)
                elif kind is bytes:
                    text += b"B" + sha256(thing).digest()
                elif id(thing) in seen:
                    text += seen[id(thing)][0]
                elif len(stack) <= self._depth:
                    stack.append(self._object(thing, kind))
                    break
                elif self._depth == _MAX_DEPTH:
                    raise pickle.PicklingError(f"a {kind.__qualname__} is nested too deeply")
            else:
                stack.pop()

    def _object(self, thing: Any, kind: type) -> Iterator[object]:
        text = self.text
        if kind is FunctionType or issubclass(kind, (type, ModuleType)):
            text += b"D%d;" % self.definitions.setdefault(id(thing), (len(self.definitions), thing))[0]
            if self._depth == _SORTING_DEPTH:
                yield getattr(thing, "__qualname__", thing.__name__)
                yield _bytecode.summary(thing.__code__).digest if kind is FunctionType else None
            return
        if issubclass(kind, (Keyed, concurrent.futures.Future)):
            yield from self._stand_in(thing)
            return

        # One list twice is not two equal lists: a call may change it. For values it makes no difference.
        is_value = kind.__hash__ is not None and kind.__hash__ is not object.__hash__
        start, mutables = len(text), self._mutables
        self._seen[id(thing)] = b"@%d;" % (len(self._seen) if is_value else -1 - mutables), thing
        self._mutables += not is_value
        if kind is dict:
            text += b"M"
            yield from self._items(thing)
        elif kind is tuple or kind is list:
            text += b"U" if kind is tuple else b"L"
            yield from self._run(thing)
        elif kind is set or kind is frozenset:
            text += b"S" if kind is set else b"Z"
            yield from self._run(sorted(thing, key=self._rank))
        elif kind is bytearray:
            text += b"Y" + sha256(thing).digest()
        elif kind is pickle.PickleBuffer:
            text += b"P" + sha256(thing.raw()).digest()
        else:
            text += b"O"
            yield from self._instance(thing, kind)
            text += b"."
        if is_value and mutables == self._mutables:
            text[start:] = form = b"V" + sha256(text[start:]).digest()
            self._seen[id(thing)] = form, thing

    def _run(self, things: Any) -> Iterable[object]:
        if _ATOMS.issuperset(map(type, things)):
            self.text += marshal.dumps(things, _PLAIN)
            return ()
        self.text += b"#%d;" % len(things)
        return tuple(things)

    def _items(self, items: dict[Any, Any]) -> Iterable[object]:
        return self._run([*items, *items.values()])

    def _rank(self, member: object) -> bytes:
        """A place in a set that does not depend on hashes. A tie can only cost a hit."""
        if type(member) in _ATOMS:
            return marshal.dumps(typing.cast(Any, member), _PLAIN)
        # A set within the member is cut short, or a graph of sets would never end.
        depth = _SORTING_DEPTH if self._depth == _MAX_DEPTH else min(self._depth - 1, 1)
        writer = _Writer(self.arrays, is_strict=False, depth=depth)
        writer.write(member)
        return bytes(writer.text)

    def _stand_in(self, thing: object) -> Iterator[object]:
        if isinstance(thing, Keyed) and thing._key is not None:
            self.text += b"K%d;%b" % (len(thing._key), thing._key)
        elif not isinstance(thing, concurrent.futures.Future):
            raise UsageError("an argument was shared by an executor without a cache; put it with this one")
        elif not thing.done():
            raise UsageError("an argument is an unfinished future from elsewhere; pass its result()")
        elif thing.cancelled() or thing.exception() is not None:
            # The call will end as this one did, so nothing is ever kept under this form.
            self.text += b"X"
        else:
            yield thing.result()

    def _instance(self, thing: Any, kind: type) -> Iterator[object]:
        numpy = sys.modules.get("numpy")
        if kind is CodeType:
            yield from ("code", _bytecode.summary(thing).digest)
        elif issubclass(kind, enum.Enum):
            yield from ("member", kind, thing._name_, thing._value_)
        elif kind is typing.TypeVar:
            # cloudpickle would give it a random id.
            yield from ("variable", thing.__name__, thing.__bound__, thing.__constraints__)
        elif (
            kind.__name__ in ("ndarray", "memmap")
            and kind is getattr(numpy, kind.__name__, None)
            and not thing.dtype.hasobject
        ):
            if id(thing) not in self.arrays:
                self.arrays[id(thing)] = _digest_of_array(thing), thing
            yield from ("array", kind, thing.dtype, thing.shape, self.arrays[id(thing)][0])
        elif steady := _definitions.without_chance(thing, kind):
            yield from ("steady", kind, steady)
        else:
            yield from self._reduced(thing, kind)

    def _reduced(self, thing: Any, kind: type) -> Iterator[object]:
        try:
            reducer = cloudpickle.Pickler.dispatch_table.get(kind)
            reduced = reducer(thing) if reducer else thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:
            if self._is_strict:
                raise
            # Such as a module's lock. It never travels: the module's source makes it anew for the call.
            yield from ("opaque", kind, getattr(thing, "__dict__", None))
            return
        if isinstance(reduced, str):
            # Pickle writes only this name. What a wrapper such as `lru_cache` holds counts too.
            module = str(getattr(thing, "__module__", None) or kind.__module__)
            yield from ("named", kind, reduced, module, sys.modules.get(module))
            if not _sources.is_library(module):
                yield from (getattr(thing, "__wrapped__", None), getattr(thing, "__dict__", None))
            return
        make, arguments, state, members, items, set_state = (*reduced, None, None, None, None)[:6]
        yield from ("reduced", make, arguments, set_state)
        for more in (members, items and chain.from_iterable(items)):
            yield from self._run([] if more is None else list(more))
        if type(state) is dict:
            # It belongs to the object, and so does not make a frozen one mutable.
            self.text += b"A"
            yield from self._items(state)
        else:
            yield state


def _digest_of_array(array: Any) -> bytes:
    # The order in memory counts, since a call can see it.
    is_by_column = array.flags.f_contiguous and not array.flags.c_contiguous
    digest = sha256(b"F" if is_by_column else b"C")
    array = array.T if is_by_column else array
    if array.nbytes and array.flags.c_contiguous:
        digest.update(array.reshape(-1).view("u1"))
    elif array.nbytes:
        step = max(_PIECE_BYTES // array.itemsize, 1)
        for start in range(0, array.size, step):
            digest.update(array.flat[start : start + step].view("u1"))
    return digest.digest()
