"""A `berth` process that answers in lines of JSON, and ends when its standard input does."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import logging
import os
import select
import shutil
import subprocess
import time
import weakref
from collections.abc import Sequence
from typing import Any

from ._errors import ServerError, UsageError

log = logging.getLogger("berth")

# What a pipe holds.
READ_BYTES = 1 << 16


class NoServer(ServerError):
    """Nothing serves the folder."""


ERRORS = {"usage": UsageError, "system": ServerError, "no_server": NoServer}


@functools.cache
def _program_of_wheel() -> str | None:
    # Slow to import, and most calls never get here.
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("berth-hpc") or []:
            if file.parts[-2:] == ("bin", "berth") and os.path.isfile(path := str(file.locate())):
                return os.path.realpath(path)
    return None


def program() -> str:
    """The wheel's own binary goes before `PATH`, which a notebook or a batch job often lacks it in."""
    found = os.environ.get("BERTH_PROGRAM") or _program_of_wheel() or shutil.which("berth")
    if not found:
        raise ServerError("cannot find the `berth` program; put it on PATH, or name it in BERTH_PROGRAM")
    return found


class Process:
    """One thread at a time may write to it, and one may read."""

    def __init__(self, words: Sequence[str], *, log_messages: bool) -> None:
        """With `log_messages`, its standard error goes to the logger and not to ours."""
        try:
            # In a session of its own, since what Ctrl-C means is for Python to decide.
            self._child = subprocess.Popen(
                [program(), *words],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if log_messages else None,
                start_new_session=True,
            )
        except OSError as error:
            raise ServerError(f"cannot run {program()}: {error.strerror}") from None
        assert isinstance(self._child.stdin, io.FileIO) and isinstance(self._child.stdout, io.FileIO)
        self._input, self._output = self._child.stdin, self._child.stdout
        self._unread = bytearray()
        self._end = weakref.finalize(self, _end, self._child)
        # An executor still needs it while Python exits.
        self._end.atexit = False
        _processes.add(self)

    def send(self, request: dict[str, Any]) -> None:
        self.write(memoryview(json.dumps(request).encode() + b"\n"))

    def write(self, unsent: bytes | memoryview) -> None:
        try:
            while unsent:
                unsent = unsent[os.write(self._input.fileno(), unsent) :]
        except BrokenPipeError:
            # It has ended, and its last words say why.
            pass

    def read(self) -> bytes:
        """Waits for some. Empty at the end."""
        return os.read(self._output.fileno(), READ_BYTES)

    def end_input(self) -> None:
        self._input.close()

    def receive(self, deadline: float | None = None) -> dict[str, Any]:
        complaint = ""
        while line := self._line(deadline):
            if line.startswith("{"):
                answer: dict[str, Any] = json.loads(line)
                return answer
            kind, _, message = line.rstrip().partition(": ")
            if kind in ("note", "warning"):
                log.log(logging.INFO if kind == "note" else logging.WARNING, "%s", message)
            else:
                complaint = complaint or f": {line.rstrip()}"
        raise ServerError(f"{program()} has ended with code {self._child.wait()}{complaint}")

    def _line(self, deadline: float | None) -> str:
        """Empty at the end."""
        # Unlike `select`, it takes descriptors above 1023.
        readable = select.poll()
        readable.register(self._output, select.POLLIN)
        while not (length := self._unread.find(b"\n") + 1):
            if not readable.poll(None if deadline is None else max(deadline - time.monotonic(), 0) * 1000):
                raise TimeoutError("the server does not answer")
            if not (more := self.read()):
                return ""
            self._unread += more
        line = self._unread[:length].decode(errors="replace")
        del self._unread[:length]
        return line

    def kill(self) -> None:
        """Any thread may call it."""
        self._child.kill()

    def end(self) -> None:
        """Ends its input, and waits for it."""
        self._end()

    def disown(self) -> None:
        """In a forked child, whose copy of the pipe would keep the process from seeing the end."""
        self._end.detach()
        self._input.close()
        self._output.close()
        # Finds that it is not our child, and so will never signal it.
        self._child.poll()


def value(answer: dict[str, Any]) -> Any:
    if "error" in answer:
        raise ERRORS[answer["kind"]](answer["error"])
    return answer["value"]


def _end(child: subprocess.Popen[bytes]) -> None:
    for pipe in (child.stdin, child.stdout):
        if pipe:
            pipe.close()
    child.wait()


_processes: weakref.WeakSet[Process] = weakref.WeakSet()


def _disown_all() -> None:
    for process in list(_processes):
        process.disown()


os.register_at_fork(after_in_child=_disown_all)
