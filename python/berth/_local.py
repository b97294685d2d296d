"""An instance that lives as long as its client."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ._client import Client
from ._options import File, WorkerOptions, flags
from ._process import Process, log, value

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Once one worker has joined, a node that takes this much longer is probably down.
STRAGGLER_PATIENCE_S = 30.0
# About what a commit takes.
JOINING_POLL_S = 0.005


def local(dir: File | None = None, **options: Unpack[WorkerOptions]) -> Client:
    """Starts an instance on what `berth run` would use: this machine, or every node of this allocation.

    Returns its client once the workers have joined. Closing the client, or the end of this process, stops
    the instance and ends its tasks. Without `dir`, its state folder is then removed.
    """
    return _Local(dir, options)


class _Local(Client):
    _no_server = "the local instance has stopped: its workers have died, were signalled or ran out of time"

    def __init__(self, dir: File | None, options: WorkerOptions) -> None:
        own_flags = flags(options)
        self._pid, self._is_temporary = os.getpid(), dir is None
        self._folder = _temporary_folder() if dir is None else os.path.abspath(dir)
        self._instance: Process | None = None
        try:
            own_flags += flags({"dir": self._folder, "temporary": self._is_temporary})
            self._instance = Process(["__instance", *own_flags], log_messages=False)
            expected = value(self._instance.receive())
            super().__init__(self._folder)
        except BaseException:
            self._stop()
            raise
        try:
            self._await_workers(expected)
        except BaseException:
            self.close()
            raise

    def _await_workers(self, expected: int) -> None:
        deadline = float("inf")
        while (joined := self._link.ask("workers")) < expected:
            now = time.monotonic()
            if now >= deadline:
                log.warning("only %d of %d workers have joined; going on with those", joined, expected)
                return
            if joined:
                deadline = min(deadline, now + STRAGGLER_PATIENCE_S)
            time.sleep(JOINING_POLL_S)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._stop()

    def _stop(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._instance:
            self._instance.end()
        if self._is_temporary:
            # The instance sees to that, unless it was killed or never started.
            shutil.rmtree(self._folder, ignore_errors=True)


def _temporary_folder() -> str:
    """At home, since other nodes do not see our `TMPDIR`."""
    home = Path.home() / ".berth"
    home.mkdir(mode=0o700, exist_ok=True)
    return tempfile.mkdtemp(prefix="local-", dir=home)
