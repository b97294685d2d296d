"""Pickles whose large parts are files.

A packed thing is `bytes` if it is small and of built-in types. Else it is three lists:

    stream     the pickle in pieces, each `bytes` or a path. A second pickle follows it, of the `Script`
    buffers    the paths of its out-of-band buffers
    slots      packed things that it refers to by position

In a slot, the value of a call in a fresh process may also be that call's folder, and whether it has ranks.
"""

from __future__ import annotations

import functools
import importlib
import io
import marshal
import mmap
import os
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

# Up to this size a thing travels with its task, and has no file.
INLINE_BYTES = 48 << 10
# From this size on an array or a string has a file of its own, which other calls can share.
LARGE_BYTES = 1 << 20
# Of one thing. Each file that is mapped holds a descriptor.
MOST_FILES = 32

Packed = Any
# Writes these bytes one after another into a file, and gives its path.
Write = Callable[[Sequence[Any]], str]
# What a pickle uses of the caller's script, by name; one function of each module whose functions it has by
# value, which leads to their globals; and whether it defines classes.
Script = tuple[dict[str, object], dict[str, types.FunctionType], bool]


def slot(position: int) -> object:
    """Stands in a pickle for what is in that slot."""
    raise pickle.UnpicklingError("this was pickled for a call of Berth's")


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class Sink:
    """What a pickler writes to. Large things arrive whole and are not copied."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.write = self.parts.append
        self.buffers: list[memoryview] = []

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < LARGE_BYTES or len(self.buffers) >= MOST_FILES:
            return True
        self.buffers.append(view)
        return False

    def plain(self) -> bytes | None:
        """If it is small."""
        is_small = len(self.parts) == 1 and len(self.parts[0]) <= INLINE_BYTES and not self.buffers
        return self.parts[0] if is_small else None

    def packed(self, write: Write, slots: list[Packed]) -> Packed:
        runs: list[list[memoryview]] = [[]]
        for part in self.parts:
            view = pickle.PickleBuffer(part).raw()
            if view.nbytes >= LARGE_BYTES and len(runs) < MOST_FILES:
                runs += [view], []
            else:
                runs[-1].append(view)
        stream: list[bytes | str] = []
        room = INLINE_BYTES
        for run in filter(None, runs):
            if (size := sum(map(len, run))) <= room:
                room -= size
                stream.append(b"".join(run))
            else:
                stream.append(write(run))
        return stream, [write([buffer]) for buffer in self.buffers], slots


def paths(packed: Packed) -> list[str]:
    """Without those of its slots."""
    return [] if type(packed) is bytes else [piece for piece in packed[0] + packed[1] if type(piece) is str]


def write_new(path: str, parts: Sequence[Any]) -> None:
    with open(path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.writelines(parts)


def mapped(path: str) -> Any:
    """All who map a file share its pages. One who writes to them gets a copy of those alone."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def load(path: str) -> Any:
    with open(path, "rb") as file:
        return marshal.loads(file.read())


def value_file(folder: str, rank: int) -> str:
    return f"{folder}/value.{rank}"


class Unpacker:
    """Each thing that it gives is new, so no call sees what another has done to its arguments."""

    buffer = staticmethod(mapped)

    def unpack(self, packed: Packed) -> Any:
        if type(packed) is bytes:
            return pickle.loads(packed)
        if len(packed) == 2:
            return self._value_in(*packed)
        stream, buffers, slots = packed
        file = io.BytesIO(b"".join([piece if type(piece) is bytes else mapped(piece) for piece in stream]))
        unpickler = _Unpickler(file, buffers=[self.buffer(path) for path in buffers])
        unpickler.unpacker, unpickler.slots = self, slots
        thing = unpickler.load()
        if script := unpickler.load():
            self.note(script)
        return thing

    def _value_in(self, folder: str, has_ranks: bool) -> object:
        """With ranks, a list. Files are asked for by name, since NFS may show an old listing."""
        values = [self.unpack(load(value_file(folder, 0)))]
        while has_ranks and os.path.exists(path := value_file(folder, len(values))):
            values.append(self.unpack(load(path)))
        return values if has_ranks else values[0]

    def note(self, script: Script) -> None:
        """Hears what a thing has of the caller's script."""

    def instead_of(self, found: Any) -> Any:
        """May replace a function or class that a pickle names."""
        return found


class _Unpickler(pickle.Unpickler):
    unpacker: Unpacker
    slots: list[Packed]

    def find_class(self, module: str, name: str) -> Any:
        package, _, own = module.rpartition(".")
        if package not in ("berth._callee", "_berth_callee"):
            return self.unpacker.instead_of(super().find_class(module, name))
        if name == "slot":
            # Not through `self`: that cycle would keep what has been mapped until it is collected.
            unpack, slots = self.unpacker.unpack, self.slots
            return lambda position: unpack(slots[position])
        return getattr(importlib.import_module(f"{__package__}.{own}"), name)
