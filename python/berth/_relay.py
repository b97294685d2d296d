"""Calls in kept interpreters. Those with the same options are the tasks of one open job.

A `berth __calls` process carries them there and their answers back. Its side, with the format of the frames,
is in `crates/berth-hpc/src/hidden/python/calls.rs`.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import select
import struct
import threading
from collections.abc import Sequence
from typing import Any

from ._callee import packing
from ._calls import Call
from ._errors import CallError, Error, ServerError, UsageError
from ._future import Future
from ._job import Job
from ._pool import Pool
from ._printer import Printer
from ._process import Process, log
from ._task import Ranges, Task, change, page

HEAD = struct.Struct("<cQI")
# A pipe takes so much whole or not at all.
PIECE_BYTES = select.PIPE_BUF - HEAD.size
# A function and its arguments fit. A call with many futures' values may not, and then has a file.
ENTRY_BYTES = 120 << 10
# A job without calls is closed within milliseconds, unless its server is away.
CLOSING_S = 5.0


class Relay:
    def __init__(self, pool: Pool, job: Job, setup: object, *, has_live_output: bool) -> None:
        """`setup` holds the files that its interpreters start from."""
        self._pool, self.job, self._setup, self._has_live_output = pool, job, setup, has_live_output
        self._pending: dict[int, Future[Any]] = {}
        self._printers: dict[int, Printer] = {}
        # Held while a call gets its index and is written.
        self._lock, self._next_index = threading.RLock(), 0
        # Whether it takes no more calls, and whether its process is gone.
        self.is_over = self._has_stopped = False
        self._process = Process(["__calls", pool.dir, str(job.id)], log_messages=False)
        self._thread = pool.start_thread(self._listen)

    def send(self, call: Call) -> None:
        future = call.future
        files: list[object] = [call.function, call.arguments.files]
        entry = marshal.dumps(call.fields())
        if len(entry) > ENTRY_BYTES:
            files.append(file := self._pool.store.write([entry]))
            entry = marshal.dumps(file.path)
        future._bytes += len(entry)
        with self._lock:
            index = self._next_index
            if is_sent := not self.is_over and future._board(self, index):
                self._next_index += 1
                future._cargo, future.job, self._pending[index] = files, self.job, future
                try:
                    while len(entry) > PIECE_BYTES:
                        self._process.write(HEAD.pack(b"+", index, PIECE_BYTES) + entry[:PIECE_BYTES])
                        entry = entry[PIECE_BYTES:]
                    self._process.write(HEAD.pack(b".", index, len(entry)) + entry)
                except BaseException:
                    # It may or may not run, and nobody will hear of it.
                    future.job = None
                    self._pending.pop(index, None)
                    raise
        if not is_sent:
            future._fail(CallError(f"job {self.job.id} has ended before the call could be added to it"))
            self._pool.retire(future)

    def _ranges(self, futures: Sequence[Future[Any]]) -> Ranges:
        """Returns when the server has them."""
        ranges: Ranges = []
        for index in sorted(future._index for future in futures):
            start = ranges.pop()[0] if ranges and ranges[-1][1] == index else index
            ranges.append((start, index + 1))
        if not self._has_stopped:
            self.job._link.ask("added", job=self.job.id, count=ranges[-1][1])
        return ranges

    def withdraw(self, futures: Sequence[Future[Any]]) -> None:
        by_index = {future._index: future for future in futures}
        # Without a server none can be cancelled. They learn of that in their own way.
        with contextlib.suppress(Error):
            for start, end in self.job._link.ask("withdraw", job=self.job.id, within=self._ranges(futures)):
                for index in range(start, end):
                    by_index.pop(index)._withdraw()
            for future in by_index.values():
                future._take()

    def end(self, futures: Sequence[Future[Any]]) -> None:
        with contextlib.suppress(Error):
            change(self.job, "cancel", self._ranges(futures))

    def task_of(self, future: Future[Any]) -> Task | None:
        tasks, _ = page(self.job, future._index, (), self._ranges([future]))
        return tasks[0][1] if tasks else None

    def close(self) -> None:
        """Its job finishes when the calls that it has are done."""
        with self._lock:
            self.is_over = True
            self._process.end_input()

    def stop(self) -> None:
        """When no call is left."""
        self.close()
        self._thread.join(CLOSING_S)
        self._process.kill()
        self._thread.join()

    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def _listen(self) -> None:
        try:
            unread = b""
            while more := self._process.read():
                unread, start, has_looked = unread + more, 0, False
                while start + HEAD.size <= len(unread):
                    kind, index, length = HEAD.unpack_from(unread, start)
                    if (end := start + HEAD.size + length) > len(unread):
                        break
                    if kind == b".":
                        self._conclude_all()
                        return
                    if kind == b"c" and not has_looked:
                        # Whoever hears of this may submit again at once, and needs a job that is open.
                        self.is_over, has_looked = self.is_over or not self._is_open(), True
                    self._hear(kind, index, unread[end - length : end])
                    start = end
                unread = unread[start:]
            if self._pending or not self.is_over:
                raise ServerError(f"the process that carries the calls of job {self.job.id} has died")
        except BaseException:
            # Nobody would hear of its calls, or ever close it.
            with contextlib.suppress(Error):
                self.job.cancel()
            raise
        finally:
            self.is_over = self._has_stopped = True
            self._process.kill()
            with self._lock:
                self._process.end()
            self._setup = None

    def _is_open(self) -> bool:
        with contextlib.suppress(UsageError):
            return self.job.open
        return False

    def _hear(self, kind: bytes, index: int, content: bytes) -> None:
        if kind in b"auc":
            if printer := self._printers.pop(index, None):
                printer.end()
            if future := self._pending.pop(index, None):
                if kind == b"a":
                    self._conclude(future, content)
                else:
                    self._conclude_without_answer(future, is_cancelled=kind == b"c")
                self._pool.retire(future)
        elif kind == b"r":
            if future := self._pending.get(index):
                future._take()
        elif kind in b"12":
            if index not in self._printers:
                self._printers[index] = Printer(is_live=self._has_live_output)
            self._printers[index].feed(kind == b"2", content)
        elif kind == b"w":
            log.warning("%s", content.decode(errors="replace"))
        else:
            no_server = self._pool.client._no_server if kind == b"N" else None
            raise ServerError(no_server or content.decode(errors="replace"))

    def _conclude(self, future: Future[Any], answer: bytes) -> None:
        kind, packed, host = marshal.loads(answer)
        files = [self._pool.store.adopt(path) for path in packing.paths(packed)]
        future._bytes += len(answer) + sum(_size(file.path) for file in files)
        place = host and f"in task {self.job.id}.{future._index + 1} on {host}"
        self._pool.conclude(future, kind, packed, place, files)

    def _conclude_without_answer(self, future: Future[Any], *, is_cancelled: bool) -> None:
        name = f"{self.job.id}.{future._index + 1}"
        if is_cancelled or future.done():
            future._give_up()
            return
        why = f"the call in task {name} has ended without a value"
        # Only a task that was never added, or has been forgotten, is refused.
        with contextlib.suppress(UsageError):
            if self.job.task(future._index + 1).state != "succeeded":
                why = self.job.why(future._index + 1)
        future._fail(CallError(why))

    def _conclude_all(self) -> None:
        """Someone has cancelled or closed the job, or one that it came after has failed."""
        self.is_over = True
        # A sender that holds the lock may be waiting for room in the pipe.
        self._process.kill()
        with self._lock:
            pending, self._pending = self._pending, {}
        is_cancelled = False
        with contextlib.suppress(UsageError):
            is_cancelled = bool(pending) and self.job.state == "cancelled"
        for future in pending.values():
            self._conclude_without_answer(future, is_cancelled=is_cancelled)
            self._pool.retire(future)


def _size(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(path)
    return 0
