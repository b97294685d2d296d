"""Which way a call takes: through the open job for its options and surroundings, or to a fresh process."""

from __future__ import annotations

import marshal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from ._calls import Call, Way, pack_whole
from ._errors import ServerError
from ._fingerprint import fingerprint
from ._parcels import Parcel
from ._pool import Pool
from ._relay import Relay
from ._surroundings import Surroundings
from ._watcher import FreshWay, Watcher

# So many jobs stay open for later calls. Each costs a process and a thread.
MOST_OPEN = 16
# At four bytes each, they fit in a job's name.
NAME_CHARACTERS = 64


class KeptWay:
    """Its job is closed when neither a call that is yet to be sent nor `Ways` refers to it."""

    is_limited = True

    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        weakref.finalize(self, relay.close).atexit = False

    def send(self, call: Call) -> None:
        self.relay.send(call)


class Ways:
    def __init__(
        self,
        pool: Pool,
        *,
        reuse: bool,
        initializer: tuple[Callable[..., object], tuple[Any, ...]] | None,
        max_tasks_per_child: int | None,
        has_live_output: bool,
    ) -> None:
        self._pool, self.reuse, self._max_tasks_per_child = pool, reuse, max_tasks_per_child
        self._initializer, self._has_live_output = initializer, has_live_output
        self._watcher = Watcher(pool, has_live_output=has_live_output)
        self._lock = threading.RLock()
        self._packed_initializer: Parcel | None = None
        self._initializer_fingerprint: bytes | None = None
        self._surroundings: Surroundings | None = None
        # By their flags, the oldest first. None for those that need a process for each call.
        self._kept: dict[tuple[str, ...], KeptWay | None] = {}
        self._relays: list[Relay] = []
        pool.at_end.append(self._stop)

    def find(self, options: dict[str, Any], flags: tuple[str, ...], function: object) -> Way:
        way, surroundings = self._kept.get(flags), self._surroundings
        if way and not way.relay.is_over and surroundings and surroundings.are_current():
            return way
        with self._lock:
            # A fresh process gets the levels of today's loggers, which are too slow to look at for a kept
            # one.
            if not (self.reuse and self._surroundings and self._surroundings.are_current()):
                self._surroundings, self._kept = self._new_surroundings(), {}
            options = {"name": _name_of(function), **options}
            if self.reuse and (flags not in self._kept or ((way := self._kept[flags]) and way.relay.is_over)):
                self._kept[flags] = self._open(self._surroundings, options)
                if len(self._kept) > MOST_OPEN:
                    del self._kept[next(iter(self._kept))]
            return self._kept.get(flags) or FreshWay(self._watcher, self._surroundings, options)

    def _new_surroundings(self) -> Surroundings:
        self._fix_initializer()
        prefix = self._pool.store.prefix
        return Surroundings(self._packed_initializer, prefix, has_live_output=self._has_live_output)

    def initializer_fingerprint(self) -> bytes | None:
        self._fix_initializer()
        return self._initializer_fingerprint

    def _fix_initializer(self) -> None:
        """At the first call, since a script may define its globals after it has made the executor."""
        with self._lock:
            if self._initializer and not self._packed_initializer:
                if self._pool.cache:
                    self._initializer_fingerprint = fingerprint(self._initializer)
                self._packed_initializer = pack_whole(self._initializer, self._pool.store)
                self._pool.store.remove_at_close(self._packed_initializer.files)

    def _open(self, surroundings: Surroundings, options: dict[str, Any]) -> KeptWay | None:
        pool, client = self._pool, self._pool.client
        # Jobs with the same setup get the same file, and so can share their interpreters.
        setup = pool.store.write([marshal.dumps(surroundings.setup(options), 2)])
        pool.store.remove_at_close([setup])
        invocation = surroundings.invocation(
            {**options, "max_running": pool.max_workers}, ["kept", setup.path]
        )
        try:
            submitted = client._link.ask(
                "calls", invocation=invocation, per_interpreter=self._max_tasks_per_child
            )
        except ServerError as error:
            raise BrokenProcessPool(str(error)) from error
        if not submitted:
            return None
        job = client._job_of(submitted)
        try:
            relay = Relay(pool, job, (setup, surroundings), has_live_output=self._has_live_output)
        except BaseException:
            job.cancel()
            raise
        self._relays = [*(each for each in self._relays if not each.has_ended()), relay]
        return KeptWay(relay)

    def _stop(self) -> None:
        for relay in self._relays:
            relay.close()
        for relay in self._relays:
            relay.stop()


def _name_of(function: object) -> str:
    # A `functools.partial` has its function there.
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))[:NAME_CHARACTERS]
