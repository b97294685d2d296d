"""Waiting for the server's events. A `berth __events` process names the jobs that have changed, and a
thread wakes whoever listens for those.

Listen first, then look, and look again when woken. That way no end is missed.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ._errors import ServerError
from ._process import Process

# How often to look if the process has been killed, or cannot be started since Python is exiting.
POLL_S = 0.1
# The pause after a look is this many times as long as that took, which bounds the load on the server.
REST = 4
# A look that took longer has waited for a server that was away.
LONGEST_REST_S = 0.5

# Is given a job's id, and whether that has ended.
Interest = Callable[[int, bool], bool]


def rest(look_s: float) -> None:
    time.sleep(min(look_s * REST, LONGEST_REST_S))


class Listener:
    """Its inbox gets a `None` when it is time to look again."""

    hears_output = False

    def __init__(self, events: Events, interest: Interest, inbox: queue.SimpleQueue[Any]) -> None:
        self._events, self.interest, self.inbox = events, interest, inbox

    def wait(self, timeout_s: float | None = None) -> list[Any]:
        """Empties the inbox, once there is something in it or the time is up."""
        if not self._events.are_heard:
            timeout_s = POLL_S if timeout_s is None else min(timeout_s, POLL_S)
        messages = []
        with contextlib.suppress(queue.Empty):
            messages.append(self.inbox.get(timeout=timeout_s and min(timeout_s, threading.TIMEOUT_MAX)))
            while True:
                messages.append(self.inbox.get_nowait())
        return messages

    def wait_until(self, deadline: float | None, awaited: str) -> None:
        """Raises `TimeoutError` if the deadline has passed already."""
        left_s = None if deadline is None else deadline - time.monotonic()
        if left_s is not None and left_s <= 0:
            raise TimeoutError(f"gave up waiting for {awaited}")
        self.wait(left_s)


class Events:
    """Costs nothing until someone listens."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Process | None = None
        self._thread: threading.Thread | None = None
        self._listeners: set[Listener] = set()
        self._is_closed = False
        self.are_heard = False

    @contextlib.contextmanager
    def listen(
        self, folder: Path, interest: Interest, inbox: queue.SimpleQueue[Any] | None = None
    ) -> Iterator[Listener]:
        listener = Listener(self, interest, inbox or queue.SimpleQueue())
        self._listeners.add(listener)
        try:
            self._start(folder)
            yield listener
        finally:
            self._listeners.discard(listener)

    def _start(self, folder: Path) -> None:
        with self._lock:
            if self.are_heard or self._is_closed:
                return
            self._process = process = Process(["__events", str(folder)], log_messages=True)
            thread = threading.Thread(target=self._relay, args=[process], name="berth-events", daemon=True)
            self.are_heard = True
            try:
                thread.start()
                self._thread = thread
            except RuntimeError:
                self.are_heard = False
                process.end()

    def _relay(self, process: Process) -> None:
        with contextlib.suppress(ServerError):
            while True:
                self._wake(process.receive()["value"])
        process.end()
        self.are_heard = False
        self._wake(None)

    def _wake(self, changes: list[tuple[int, str]] | None) -> None:
        """Without `changes`, anything may have changed."""
        for listener in self._listeners.copy():
            is_concerned = changes is None or any(
                listener.interest(job, kind == "end")
                for job, kind in changes
                if kind != "output" or listener.hears_output
            )
            if is_concerned and listener.inbox.empty():
                listener.inbox.put(None)

    def abandon(self) -> None:
        """Takes no lock and does not wait, so a finalizer may call it."""
        self._is_closed = True
        if self._process:
            self._process.kill()

    def close(self) -> None:
        with self._lock:
            self.abandon()
        if self._thread:
            self._thread.join()
