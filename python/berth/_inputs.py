"""Entries, rows and graphs that are given as Python values. `berth` reads them from temporary files."""

from __future__ import annotations

import contextlib
import csv
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

from ._errors import UsageError
from ._options import is_collection, word
from ._process import log

# The options that take a list in place of a file.
LISTS = ("each_line", "commands", "table")


class Inputs(contextlib.AbstractContextManager["Inputs"]):
    """Removes its files at the end, and keeps their names out of errors and warnings."""

    def __init__(self) -> None:
        self._places: dict[str, Callable[[int | None], str]] = {}

    @contextlib.contextmanager
    def file(self, place: Callable[[int | None], str]) -> Iterator[IO[str]]:
        """`place` says what a line stands for, or else the whole."""
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", errors="surrogateescape", newline="", prefix="berth-", delete=False
        ) as file:
            self._places[file.name] = place
            log.addFilter(self._reword)
            yield file

    def with_files(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options, with a file's name in place of each list of entries or rows."""
        null = bool(options.get("null"))
        return {
            key: self._write(key, value, null) if key in LISTS and is_collection(value) else value
            for key, value in options.items()
        }

    def _write(self, key: str, items: Iterable[Any], null: bool) -> str:
        with self.file(lambda line: f"{key} line {line}" if line else key) as file:
            if key == "table":
                _rows(key, items, file)
            else:
                file.writelines(lines(key, items, null=null))
            return file.name

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        log.removeFilter(self._reword)
        for path in self._places:
            os.unlink(path)
        if isinstance(error, UsageError) and self._places:
            error.args = (self._without_paths(str(error)),)

    def _reword(self, warning: logging.LogRecord) -> bool:
        """Says whether it is to be shown. Unlike a file's first line, the keys of a dict are surely names."""
        text = warning.getMessage()
        warning.msg, warning.args = self._without_paths(text), ()
        return warning.msg == text or "is taken as the header" not in text

    def _without_paths(self, text: str) -> str:
        # Another thread's warning may pass while a file is added.
        paths = "|".join(map(re.escape, list(self._places)))
        return re.sub(rf"({paths})(?: line (\d+))?", self._place, text)

    def _place(self, match: re.Match[str]) -> str:
        return self._places[match[1]](int(match[2]) if match[2] else None)


def lines(key: str, entries: Iterable[Any], *, null: bool) -> Iterator[str]:
    """Each with its end. What would become no task or two is refused, as it would shift all later numbers."""
    for position, entry in enumerate(map(word, entries)):
        if null and (not entry or "\0" in entry):
            raise UsageError(f"{key}[{position}] is empty or has a NUL: {entry!r}")
        if not null and (not entry.strip() or "\n" in entry or "\r" in entry):
            raise UsageError(f"{key}[{position}] is blank or has a line break: {entry!r}")
        yield entry + ("\0" if null else "\n")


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
