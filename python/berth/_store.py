"""An executor's files in the folder that all nodes see. Each is removed once nothing refers to it."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

from ._callee import packing

# Of each end of a file. Contents that agree there are compared in full.
SAMPLE_BYTES = 4 << 10
# Fits into a core's cache.
COMPARED_BYTES = 256 << 10


class File:
    """Or a folder."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.remove = weakref.finalize(self, _remove, path, os.getpid())
        # Calls may go on while Python exits.
        self.remove.atexit = False


def _remove(path: str, pid: int) -> None:
    if os.getpid() == pid:
        try:
            os.unlink(path)
        except OSError:
            shutil.rmtree(path, ignore_errors=True)


class Store:
    def __init__(self, folder: str) -> None:
        self._folder, self._name = folder, f"data-{os.urandom(8).hex()}-"
        self.prefix = f"{folder}/{self._name}"
        self.written_bytes = 0
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._by_sample: weakref.WeakValueDictionary[tuple[int, int], File] = weakref.WeakValueDictionary()
        self._by_path: weakref.WeakValueDictionary[str, File] = weakref.WeakValueDictionary()
        # Those that users' objects may refer to for longer than any call does.
        self._lasting: weakref.WeakSet[File] = weakref.WeakSet()

    def new_folder(self) -> File:
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        return File(tempfile.mkdtemp(prefix="call-", dir=self._folder))

    def write(self, parts: Sequence[Any]) -> File:
        """What is there already is not written again. An array may have changed, so only its bytes tell."""
        size = sum(map(len, parts))
        sample = size, zlib.crc32(parts[-1][-SAMPLE_BYTES:], zlib.crc32(parts[0][:SAMPLE_BYTES]))
        if (known := self._by_sample.get(sample)) and _has(known.path, parts):
            return known
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        file = self.adopt(f"{self.prefix}{next(self._numbers)}")
        try:
            packing.write_new(file.path, parts)
        except BaseException:
            file.remove()
            raise
        self._by_sample[sample] = file
        self.written_bytes += size
        return file

    def adopt(self, path: str) -> File:
        file = self._by_path[path] = File(path)
        return file

    def remove_at_close(self, files: Sequence[File]) -> None:
        with self._lock:
            self._lasting.update(files)

    def close(self) -> None:
        """What the calls of another executor still need stays until they are done."""
        with self._lock:
            for file in list(self._lasting):
                file.remove()
        # Attempts that were killed or are of no interest have left these.
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                if name.startswith(self._name) and (path := f"{self._folder}/{name}") not in self._by_path:
                    _remove(path, os.getpid())


def _has(path: str, parts: Sequence[Any]) -> bool:
    # Only a `bytearray` compares with any buffer at the speed of memory.
    stored = bytearray(COMPARED_BYTES)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        for part in [memoryview(part) for part in parts]:
            for start in range(0, len(part), COMPARED_BYTES):
                piece = part[start : start + COMPARED_BYTES]
                into = stored if len(piece) == COMPARED_BYTES else bytearray(len(piece))
                if file.readinto(into) != len(piece) or into != piece:
                    return False
        return True
    return False
