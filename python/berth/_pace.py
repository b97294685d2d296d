"""How often to look while waiting.

Waiting is looking again and again. So no end is missed, also across a restart of the server, and one
connection serves any number of threads.
"""

from __future__ import annotations

import time

# About what a commit takes.
SHORTEST_PAUSE_S = 0.005
# What people do not notice at the end of a long task.
LONGEST_PAUSE_S = 0.5
# Between those, an end is seen this part of the wait late.
LATENESS = 0.1
# A pause is also this many times as long as the look before it, which bounds the load on the server.
REST = 4


class Pace:
    def __init__(self, timeout: float | None = None) -> None:
        self._quiet_since = time.monotonic()
        self.deadline = None if timeout is None else self._quiet_since + timeout

    def stir(self) -> None:
        """Something has happened, so more may soon."""
        self._quiet_since = time.monotonic()

    def pause_s(self) -> float:
        return min(max((time.monotonic() - self._quiet_since) * LATENESS, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)

    def pause(self, awaited: str, look_s: float = 0) -> None:
        """Raises `TimeoutError` once the time is up."""
        pause_s = max(self.pause_s(), look_s * REST)
        if self.deadline is not None:
            if (left_s := self.deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"gave up waiting for {awaited}")
            pause_s = min(pause_s, left_s)
        time.sleep(pause_s)
