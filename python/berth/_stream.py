"""`stream=True`: entries become tasks while they are being made.

A `berth __bridge` of the stream's own does what `berth submit --stream` does. It reads a named pipe, which
fills when too many tasks wait, and so holds back whoever makes the entries.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from ._errors import Error, UsageError
from ._inputs import lines
from ._job import Job
from ._link import Link, invocation
from ._options import is_collection
from ._process import Process, value
from ._task import change


class Stream(contextlib.AbstractContextManager["Stream"]):
    """Call `submit` with words made of its `options`, and then `feed`."""

    def __init__(self, link: Link, options: Mapping[str, Any]) -> None:
        keys = [key for key in ("each_line", "commands") if options.get(key) is not None]
        if len(keys) != 1:
            raise UsageError("stream=True takes its entries from either each_line or commands")
        self._link, self.options, [self._key] = link, dict(options), keys
        self._lines: Iterator[str] | None = None
        with contextlib.ExitStack() as cleanup:
            if is_collection(entries := options[self._key]):
                self._lines = lines(self._key, entries, null=bool(options.get("null")))
                self._path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), self._key)
                os.mkfifo(self._path)
                # While we hold both ends, nobody waits to open either.
                self._both_ends = cleanup.enter_context(os.fdopen(os.open(self._path, os.O_RDWR), "rb"))
                self.options[self._key] = self._path
            self._bridge = Process(["__bridge", f"--dir={link.dir}"], log_messages=True)
            cleanup.callback(self._bridge.end)
            cleanup.callback(self._bridge.kill)
            self._cleanup = cleanup.pop_all()

    def submit(self, words: list[str]) -> Any:
        self._bridge.send({"ask": "submit", "invocation": invocation(words), "streams": True})
        return value(self._bridge.receive())

    def feed(self, job: Job) -> None:
        """Returns when the entries have ended, or the job has been cancelled."""
        try:
            if self._lines:
                self._write(self._lines)
            value(self._bridge.receive())
        except BaseException:
            # Left open it would never end, and closed as usual it could pass for a success.
            self._bridge.kill()
            self._bridge.end()
            with contextlib.suppress(Error):
                change(job, "cut_short")
            raise

    def _write(self, entries: Iterator[str]) -> None:
        pipe = os.open(self._path, os.O_WRONLY)
        self._both_ends.close()
        try:
            for line in entries:
                if not _send(pipe, os.fsencode(line)):
                    return
        except BaseException:
            # Before the pipe ends, which it would take for the end of the entries.
            self._bridge.kill()
            raise
        finally:
            os.close(pipe)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._cleanup.close()
        if isinstance(error, UsageError) and self._lines:
            error.args = (str(error).replace(self._path, self._key),)


def _send(pipe: int, data: bytes) -> bool:
    """Says whether anyone still reads."""
    try:
        while data:
            data = data[os.write(pipe, data) :]
    except BrokenPipeError:
        return False
    return True
