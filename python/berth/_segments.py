"""The files of a cache. Each writer appends to a segment of its own, so none needs a lock on a file.

A segment is a row of records, with numbers in little-endian order:

    4 bytes    `_MAGIC`
    16         the key
    8          the length of the value
    4          the CRC-32 of the value
    4          the CRC-32 of the above, started from the record's offset
    ...        the value

The offset is in the checksum so that a record within a value is never taken for a real one.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

SUFFIX = ".values"
_MAGIC = b"\xbe\x27hV"
_FIELDS = struct.Struct("<4s16sQI")
_HEADER_BYTES = _FIELDS.size + 4
# How much is read at once in search of the next record after a damaged one.
_SEARCH_BYTES = 1 << 16
# What the crash of a machine may lose, against a wait for the file server in every call.
_SYNC_EVERY_S = 5.0


def _header(offset: int, key: bytes, length: int, checksum: int) -> bytes:
    fields = _FIELDS.pack(_MAGIC, key, length, checksum)
    return fields + zlib.crc32(fields, offset & 0xFFFFFFFF).to_bytes(4, "little")


def _read_header(file: BinaryIO, offset: int) -> tuple[bytes, int, int] | None:
    file.seek(offset)
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES:
        return None
    _, key, length, checksum = _FIELDS.unpack_from(header)
    return (key, length, checksum) if header == _header(offset, key, length, checksum) else None


def scan(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """The key and offset of each record. Values are skipped, so `read` may yet find one damaged."""
    offset, size = 0, file.seek(0, os.SEEK_END)
    while offset + _HEADER_BYTES <= size:
        if header := _read_header(file, offset):
            if (end := offset + _HEADER_BYTES + header[1]) <= size:
                yield header[0], offset
            offset = end
        else:
            file.seek(offset + 1)
            found = file.read(_SEARCH_BYTES + len(_MAGIC)).find(_MAGIC)
            offset += 1 + (_SEARCH_BYTES if found < 0 else found)


def read(file: BinaryIO, offset: int, key: bytes) -> bytes | None:
    header = _read_header(file, offset)
    if header is None or header[0] != key:
        return None
    value = file.read(header[1])
    return value if (len(value), zlib.crc32(value)) == header[1:] else None


class Writer:
    """Of a new segment. Not for two threads at once."""

    def __init__(self, folder: str) -> None:
        # Names sort by age.
        self.path = f"{folder}/{time.time_ns():016x}-{os.urandom(8).hex()}{SUFFIX}"
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._end = 0
        self._synced = time.monotonic()

    def append(self, key: bytes, pieces: Sequence[bytes | memoryview]) -> int:
        """Gives the record's offset, once the system has all of it."""
        length = checksum = 0
        for piece in pieces:
            length, checksum = length + len(piece), zlib.crc32(piece, checksum)
        start = end = self._end
        header = _header(start, key, length, checksum)
        try:
            # A small value is one piece, and takes one system call.
            for piece in (header + pieces[0], *pieces[1:]):
                rest = memoryview(piece)
                while rest:
                    written = os.pwrite(self._descriptor, rest, end)
                    rest, end = rest[written:], end + written
        except OSError:
            # Gives the room back, so that smaller values may still fit.
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, start)
            raise
        self._end = end
        if time.monotonic() > self._synced + _SYNC_EVERY_S:
            os.fdatasync(self._descriptor)
            self._synced = time.monotonic()
        return start

    def close(self) -> None:
        try:
            os.fsync(self._descriptor)
        finally:
            os.close(self._descriptor)
