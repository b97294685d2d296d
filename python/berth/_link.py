"""A client's one connection. A `berth __bridge` process holds it, and parses all options, so that they
are defined only once. Its side is in `crates/berth-hpc/src/hidden/python`.
"""

from __future__ import annotations

import os
import queue
import threading
import time
import weakref
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ._errors import ServerError
from ._events import Events, Interest, Listener
from ._process import NoServer, Process, value

# A caller whose time is up still waits this long for the answer that is under way.
LEAST_PATIENCE_S = 5.0


def as_text(word: str) -> str:
    """JSON has no bytes, so each travels as the character of its number."""
    return os.fsencode(word).decode("latin-1")


def as_bytes(text: str) -> bytes:
    return text.encode("latin-1")


def invocation(words: list[str]) -> dict[str, Any]:
    """A command line, with the folder and the variables of this moment."""
    return {
        "words": [as_text(word) for word in words],
        "cwd": as_text(os.getcwd()),
        "variables": [(as_text(name), as_text(value)) for name, value in os.environ.copy().items()],
    }


class Link:
    """Safe to share among threads. After a fork, or an interrupted request, it connects anew."""

    def __init__(self, flags: list[str], no_server: str | None = None) -> None:
        """`no_server` is what to say when nothing serves the folder."""
        self._flags, self._no_server = flags, no_server
        self._is_closed = False
        self._bridge: Process | None
        self.start_afresh()
        _links.add(self)
        try:
            self.dir = Path(os.fsdecode(as_bytes(self.ask("folder"))))
        except BaseException:
            self.close()
            raise
        self._flags = [f"--dir={self.dir}"]

    def ask(self, ask: str, deadline: float | None = None, **fields: Any) -> Any:
        patience_s = -1 if deadline is None else max(deadline - time.monotonic(), LEAST_PATIENCE_S)
        if not self._lock.acquire(timeout=min(patience_s, threading.TIMEOUT_MAX)):
            raise TimeoutError("the server does not answer")
        try:
            if self._is_closed:
                raise ServerError("the client is closed")
            self._bridge = self._bridge or Process(["__bridge", *self._flags], log_messages=True)
            self._bridge.send({"ask": ask, **fields})
            answer = self._bridge.receive(None if deadline is None else time.monotonic() + patience_s)
        except BaseException:
            # Its answer would be taken for that of the next request.
            self._hang_up()
            if self._is_closed:
                raise ServerError("the client is closed") from None
            raise
        finally:
            self._lock.release()
        try:
            return value(answer)
        except NoServer as error:
            raise ServerError(self._no_server or str(error)) from None

    def listen(
        self, interest: Interest, inbox: queue.SimpleQueue[Any] | None = None
    ) -> AbstractContextManager[Listener]:
        return self._events.listen(self.dir, interest, inbox)

    def _hang_up(self) -> None:
        bridge, self._bridge = self._bridge, None
        if bridge:
            bridge.kill()
            bridge.end()

    def close(self) -> None:
        self._is_closed = True
        # Another thread may hold the lock while it waits for a server that is gone.
        if bridge := self._bridge:
            bridge.kill()
        with self._lock:
            self._hang_up()
        self._events.close()

    def start_afresh(self) -> None:
        """Also in a forked child."""
        self._lock, self._events = threading.Lock(), Events()
        self._bridge = None
        # An executor still listens while Python exits.
        weakref.finalize(self, self._events.abandon).atexit = False


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _start_all_afresh() -> None:
    for link in list(_links):
        link.start_afresh()


os.register_at_fork(after_in_child=_start_all_afresh)
