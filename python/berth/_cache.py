"""`Executor(cache=DIR)`: the values of calls that have succeeded, kept for the next run of a script."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import tempfile
import threading
from collections import defaultdict
from hashlib import sha256
from types import FunctionType
from typing import Any, BinaryIO

from . import _definitions, _segments, _sources
from ._callee import answers
from ._errors import UsageError
from ._fingerprint import SIZE, fingerprint

log = logging.getLogger("berth")

MARKER, FORMAT = "berth-cache-format", b"1\n"
# Every run adds a segment, and a process may have only so many open files.
_MAX_OPEN = 16
# With a million entries, a search goes through some sixty.
_BUCKETS = 1 << 14
# Of a table's numbers: an offset of 64 bits and a segment's number of 32.
_NUMBER_BYTES = 12


class Cache:
    """Threads may share it. It has what the folder held when it was opened, and what it has kept since."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.abspath(folder)
        # Three locks, so that a submit does not wait while a large value is written.
        self._tables, self._reading, self._writing = threading.Lock(), threading.Lock(), threading.Lock()
        self._calls, self._places = _Table(), _Table()
        self._paths: list[str] = []
        self._readers: dict[int, BinaryIO] = {}
        self._writer: _segments.Writer | None = None
        self._is_closed = False
        self._warned: set[str] = set()
        try:
            _prepare(self._folder)
            names = sorted(name for name in os.listdir(self._folder) if name.endswith(_segments.SUFFIX))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot use {self._folder} as a cache: {cause}") from None
        for number, name in enumerate(names):
            self._paths.append(f"{self._folder}/{name}")
            with contextlib.suppress(OSError), _open_own(self._paths[number]) as file:
                for key, offset in _segments.scan(file):
                    self._places.add(key, number << 64 | offset)
        _sources.look_again()
        self._edits = _sources.edits()

    def key(self, function: bytes, arguments: object) -> bytes:
        """Equal calls are numbered, so that a hundred random samples do not become one."""
        call = sha256(function + fingerprint(arguments)).digest()[:SIZE]
        with self._tables:
            earlier = self._calls.count(call)
        return sha256(b"%b%d" % (call, earlier)).digest()[:SIZE] if earlier else call

    def find(self, key: bytes) -> tuple[bool, object]:
        """Whether there is a value, and that value."""
        with self._tables:
            places = self._places.get(key)
        for place in places:
            # Unpickling runs the user's code, which may raise anything.
            with contextlib.suppress(Exception):
                if (pickled := self._read(key, *divmod(place, 1 << 64))) is not None:
                    return True, pickle.loads(pickled)
        return False, None

    def keep(self, key: bytes, value: object) -> None:
        """Never raises: the call has its value all the same."""
        try:
            # Nobody can tell whether the call imported the old text or the new.
            if _sources.edits() != self._edits:
                self._warn("edit", "a module was edited while in use, so this executor keeps no more values")
                return
            pieces = _Pieces()
            _Pickler(pieces, pickle.HIGHEST_PROTOCOL).dump(value)
        except Exception as error:
            self._warn("pickle", f"a value is not kept, since it cannot be pickled: {error}")
            return
        try:
            with self._writing:
                if self._writer is None:
                    self._writer = _segments.Writer(self._folder)
                    self._paths.append(self._writer.path)
                place = len(self._paths) - 1 << 64 | self._writer.append(key, pieces)
            with self._tables:
                self._places.add(key, place)
        except OSError as error:
            self._warn("write", f"values are not being kept: {error.strerror}")
        if self._is_closed:
            self.close()

    def close(self) -> None:
        """A call that ends later is still kept."""
        self._is_closed = True
        with self._reading:
            while self._readers:
                self._readers.popitem()[1].close()
        with self._writing:
            writer, self._writer = self._writer, None
            try:
                if writer:
                    writer.close()
            except OSError as error:
                self._warn("write", f"the last values may not have been kept: {error.strerror}")

    def _read(self, key: bytes, segment: int, offset: int) -> bytes | None:
        with self._reading:
            file = self._readers.pop(segment, None) or _open_own(self._paths[segment])
            self._readers[segment] = file
            try:
                return _segments.read(file, offset, key)
            finally:
                if self._is_closed or len(self._readers) > _MAX_OPEN:
                    self._readers.pop(next(iter(self._readers))).close()

    def _warn(self, topic: str, message: str) -> None:
        with self._tables:
            is_first = topic not in self._warned
            self._warned.add(topic)
        if is_first:
            log.warning("cache %s: %s", self._folder, message)


def _prepare(folder: str) -> None:
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except FileExistsError:
        raise ValueError("it is not a folder") from None
    if os.stat(folder).st_uid != os.geteuid():
        raise ValueError("another user owns it, and reading a pickle can run any code")
    try:
        with _open_own(f"{folder}/{MARKER}") as file:
            found = file.read(80)
    except FileNotFoundError:
        # It appears whole, since another script may be starting too.
        descriptor, partial = tempfile.mkstemp(prefix=f"{MARKER}.", dir=folder)
        with open(descriptor, "wb") as new:
            new.write(found := FORMAT)
            new.flush()
            os.fsync(descriptor)
        os.replace(partial, f"{folder}/{MARKER}")
    if found != FORMAT:
        theirs, ours = (text.decode(errors="replace").strip() for text in (found, FORMAT))
        raise ValueError(
            f"it has format {theirs!r}, and this Berth reads format {ours!r}; name another folder"
        )
    if not os.access(folder, os.W_OK):
        raise ValueError("it is not writable")


def _open_own(path: str) -> BinaryIO:
    """Others may be able to write to the folder, and their pickles must not be read."""

    def opener(path: str, flags: int) -> int:
        # A named pipe would wait for a writer.
        descriptor = os.open(path, flags | os.O_NONBLOCK)
        if os.fstat(descriptor).st_uid != os.geteuid():
            os.close(descriptor)
            raise PermissionError(f"another user owns {path}")
        return descriptor

    return open(path, "rb", opener=opener)


class _Table:
    """Numbers by key, packed into bytes, in a quarter of the memory that a dict would take."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, key: bytes, number: int) -> None:
        self._buckets[hash(key) % _BUCKETS] += key + number.to_bytes(_NUMBER_BYTES, "little")

    def get(self, key: bytes) -> list[int]:
        """In the order in which they were added."""
        bucket = self._buckets[hash(key) % _BUCKETS]
        numbers, at = [], 0
        while at := _after(bucket, key, at):
            numbers.append(int.from_bytes(bucket[at : at + _NUMBER_BYTES], "little"))
        return numbers

    def count(self, key: bytes) -> int:
        """Gives the key's number, at first 0, and raises it by one."""
        bucket = self._buckets[hash(key) % _BUCKETS]
        if not (at := _after(bucket, key, 0)):
            self.add(key, 1)
            return 0
        number = int.from_bytes(bucket[at : at + _NUMBER_BYTES], "little")
        bucket[at : at + _NUMBER_BYTES] = (number + 1).to_bytes(_NUMBER_BYTES, "little")
        return number


def _after(bucket: bytearray, key: bytes, start: int) -> int:
    """Where the key of the next such entry ends, or 0."""
    at = bucket.find(key, start)
    while at > 0 and at % (SIZE + _NUMBER_BYTES):
        at = bucket.find(key, at + 1)
    return 0 if at < 0 else at + SIZE


class _Pieces(list[memoryview]):
    """A file that holds on to what pickle writes, so that an array is not copied."""

    def write(self, piece: Any) -> None:
        self.append(pickle.PickleBuffer(piece).raw())


class _Pickler(answers._Pickler):
    """Names the script's classes. One stored by value would come back as another, or overwrite today's."""

    def reducer_override(self, thing: object) -> object:
        if isinstance(thing, (type, FunctionType)):
            if _definitions.is_found_by_name(thing):
                return NotImplemented
            name = thing.__module__, thing.__qualname__
            if isinstance(thing, type) and thing in _definitions.local_classes(*name):
                return _todays_class, (*name, fingerprint(thing))
        return super().reducer_override(thing)


def _todays_class(module: str, name: str, mark: bytes) -> type:
    """For one that was defined in a function. Stored values name this function, so it must keep its place."""
    for kind in reversed(_definitions.local_classes(module, name)):
        if fingerprint(kind) == mark:
            return kind
    raise pickle.UnpicklingError(f"this run has no class {name} like the stored one")
