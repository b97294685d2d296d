"""Entries, rows and graphs that are given as Python values. `berth` reads them from temporary files."""

from __future__ import annotations

import contextlib
import csv
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

from ._errors import UsageError
from ._options import is_collection, word


class Inputs(contextlib.AbstractContextManager["Inputs"]):
    """Removes its files at the end, and keeps their names out of error messages."""

    def __init__(self) -> None:
        self._places: dict[str, Callable[[int | None], str]] = {}

    @contextlib.contextmanager
    def file(self, place: Callable[[int | None], str]) -> Iterator[IO[str]]:
        """`place` says what a line stands for, or else the whole."""
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", errors="surrogateescape", newline="", prefix="berth-", delete=False
        ) as file:
            self._places[file.name] = place
            yield file

    def with_files(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options, with a file's name in place of each list of entries or rows."""
        return {
            key: self._write(key, value) if key in WRITERS and is_collection(value) else value
            for key, value in options.items()
        }

    def _write(self, key: str, items: Iterable[Any]) -> str:
        with self.file(lambda line: f"{key} line {line}" if line else key) as file:
            WRITERS[key](key, items, file)
            return file.name

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for path in self._places:
            os.unlink(path)
        if isinstance(error, UsageError) and self._places:
            paths = "|".join(map(re.escape, self._places))
            error.args = (re.sub(rf"({paths})(?: line (\d+))?", self._place, str(error)),)

    def _place(self, match: re.Match[str]) -> str:
        return self._places[match[1]](int(match[2]) if match[2] else None)


def _lines(key: str, entries: Iterable[Any], file: IO[str]) -> None:
    for position, entry in enumerate(map(word, entries)):
        # Such a line would become no task or two, and shift the numbers of all later ones.
        if not entry.strip() or "\n" in entry or "\r" in entry:
            raise UsageError(f"{key}[{position}] is blank or has a line break: {entry!r}")
        file.write(entry + "\n")


def _rows(key: str, rows: Iterable[Any], file: IO[str]) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
    columns: list[str] = []
    for position, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"{key} is a file's name or a list of dicts, but {key}[{position}] is {row!r}")
        if not columns:
            writer.writerow(columns := list(row))
        if row.keys() != set(columns):
            raise UsageError(f"{key}[{position}] has the keys {list(row)}, but {key}[0] has {columns}")
        fields = [word(row[column]) for column in columns]
        if not "".join(fields).strip():
            raise UsageError(f"{key}[{position}] is blank")
        writer.writerow(fields)


WRITERS = {"each_line": _lines, "commands": _lines, "table": _rows}
