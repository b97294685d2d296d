"""Jobs and their tasks, once they are submitted."""

from __future__ import annotations

import bisect
import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from ._errors import JobError
from ._events import rest
from ._link import Link, as_bytes

State = Literal["waiting", "running", "succeeded", "failed", "cancelled", "skipped"]
FINAL: tuple[State, ...] = ("succeeded", "failed", "cancelled", "skipped")

# As many as fit in a page of 2,000 tasks. What lies beyond them is found by a later look.
RANGES_PER_PAGE = 1000


@dataclasses.dataclass(frozen=True)
class Task:
    """A task as it was when it was read, with its last attempt. The fields of `berth task list --json`."""

    job: Job
    task: int
    name: str | None
    state: State
    attempts: int
    outcome: str | None
    exit_code: int | None
    signal: int | None
    error: str | None
    worker: int | None
    host: str | None
    nodes: int | None
    cpus: list[int]
    gpus: list[str]
    started_at: float | None
    wall_s: float | None
    cpu_s: float | None
    max_rss_bytes: int | None

    def output(self, *, stderr: bool = False) -> str:
        return self.job.output(self.task, stderr=stderr)

    def why(self) -> str:
        return self.job.why(self.task)


TASK_FIELDS = [field.name for field in dataclasses.fields(Task) if field.name != "job"]


class Job:
    """A job on the server. Every property asks anew.

    Where a method takes a `task`, that is its number, or in a graph also `NAME` or `NAME[ID]`.
    """

    def __init__(self, link: Link, id: int) -> None:
        self._link, self.id = link, id

    def __repr__(self) -> str:
        return f"<berth.Job {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self._link.dir, self.id) == (other._link.dir, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def _summary(self, deadline: float | None = None, *, awaited: bool = False) -> Any:
        """If it is `awaited`, it is an error that no server will ever finish it."""
        return self._link.ask("job", deadline, job=self.id, awaited=awaited)

    @property
    def name(self) -> str:
        return str(self._summary()["name"])

    @property
    def state(self) -> State:
        """The first of running, waiting, failed, cancelled and skipped that a task has, else succeeded."""
        state: State = self._summary()["state"]
        return state

    @property
    def counts(self) -> dict[State, int]:
        """How many tasks are in each state."""
        return dict(self._summary()["counts"])

    def wait(self, timeout: float | None = None, *, check: bool = False) -> Job:
        """Returns the job once it has finished, or raises `TimeoutError` after `timeout` seconds.

        With `check`, a job that did not succeed is a `JobError` that says why.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._link.listen(lambda job, has_ended: job == self.id and has_ended) as listener:
            while (state := self._summary(deadline, awaited=True)["state"]) not in FINAL:
                listener.wait_until(deadline, f"job {self.id}")
        if check and state != "succeeded":
            raise JobError(self.why())
        return self

    def results(self, timeout: float | None = None) -> Iterator[Task]:
        """Yields each task once, as it finishes in any state. `timeout` is for all of them together."""
        deadline, seen = None if timeout is None else time.monotonic() + timeout, 0
        unseen = _Ranges(sum(self._summary(deadline, awaited=True)["counts"].values()))
        with self._link.listen(lambda job, _: job == self.id) as listener:
            while True:
                counts = self._summary(deadline, awaited=True)["counts"]
                finished, look_s = sum(counts[state] for state in FINAL), 0.0
                start: int | None = 0
                while seen < finished and start is not None and (ranges := unseen.since(start)):
                    began = time.monotonic()
                    tasks, start = self._page(ranges[0][0], FINAL, ranges, deadline)
                    look_s += 0 if tasks else time.monotonic() - began
                    for index, task in tasks:
                        unseen.remove(index)
                        seen += 1
                        yield task
                if not unseen.since(0):
                    return
                rest(look_s)
                listener.wait_until(deadline, f"job {self.id}")

    def tasks(self, *states: State) -> Iterator[Task]:
        """Yields its tasks in order, as they are now: all, or those in one of these states."""
        start: int | None = 0
        while start is not None:
            tasks, start = self._page(start, states)
            yield from (task for _, task in tasks)

    def _page(
        self,
        start: int,
        states: Iterable[State],
        within: list[tuple[int, int]] | None = None,
        deadline: float | None = None,
    ) -> tuple[list[tuple[int, Task]], int | None]:
        page = self._link.ask("tasks", deadline, job=self.id, start=start, states=list(states), within=within)
        tasks = [
            (index, Task(self, *(task[field] for field in TASK_FIELDS))) for index, task in page["tasks"]
        ]
        return tasks, page["next"]

    def output(self, task: int | str | None = None, *, stderr: bool = False) -> str:
        """What one task, or else all in order, has written so far. Bytes that are not UTF-8 are replaced."""
        return b"".join(self.read(task, stderr=stderr)).decode(errors="replace")

    def read(self, task: int | str | None = None, *, stderr: bool = False) -> Iterator[bytes]:
        """The same as exact bytes, in pieces of about a megabyte."""
        cursor = (0, 0)
        while cursor:
            page = self._link.ask("output", what=self._name_of(task), stderr=stderr, cursor=cursor)
            cursor = page["next"]
            if page["bytes"]:
                yield as_bytes(page["bytes"])

    def why(self, task: int | str | None = None) -> str:
        """Says why the job or the task waits or failed."""
        return str(self._link.ask("why", what=self._name_of(task)))

    def cancel(self) -> None:
        """Cancels waiting tasks, and has running ones ended. `wait` returns when they are gone."""
        self._link.ask("cancel", jobs=[self.id])

    def _name_of(self, task: int | str | None) -> str:
        return str(self.id) if task is None else f"{self.id}.{task}"


class _Ranges:
    """A set of indexes whose size follows its holes, since a job may have a trillion tasks."""

    def __init__(self, count: int) -> None:
        self._ranges = [(0, count)]

    def _position(self, index: int) -> int:
        """Of the first range that ends after the index."""
        position = bisect.bisect(self._ranges, (index + 1,))
        return position - 1 if position and self._ranges[position - 1][1] > index else position

    def since(self, index: int) -> list[tuple[int, int]]:
        position = self._position(index)
        return [
            (max(start, index), end) for start, end in self._ranges[position : position + RANGES_PER_PAGE]
        ]

    def remove(self, index: int) -> None:
        position = self._position(index)
        start, end = self._ranges[position]
        self._ranges[position : position + 1] = [
            (first, last) for first, last in ((start, index), (index + 1, end)) if first < last
        ]
