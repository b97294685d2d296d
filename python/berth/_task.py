"""One task, and some of a job's tasks."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._errors import JobError
from ._events import rest
from ._link import as_bytes, as_text
from ._options import State, Terms, flags
from ._rows import from_json, rows

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._job import Job

FINAL: tuple[State, ...] = ("succeeded", "failed", "cancelled", "skipped")

# Indexes of tasks, which count from 0 whatever their numbers are. Each range is without its end.
Ranges = list[tuple[int, int]]
END = 2**64 - 1


@dataclasses.dataclass(frozen=True)
class Task:
    """A task as it was when it was read: the fields of `berth task list --json`, and its result."""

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
    held: bool = False
    params: dict[str, str] = dataclasses.field(default_factory=dict)
    result: dict[str, Any] = dataclasses.field(default_factory=dict)
    result_error: str | None = None
    memory_given_bytes: int | None = None
    excused: bool = False

    def output(self, *, stderr: bool = False) -> str:
        return self.job.output(self.task, stderr=stderr)

    def why(self) -> str:
        return self.job.why(self.task)

    def wait(self, timeout: float | None = None, *, check: bool = False) -> Task:
        """Returns the task as it is once it has finished. This one stays as it was."""
        return self.job.select(self.task).wait(timeout, check=check)[0]

    def cancel(self) -> bool:
        """As for `Tasks`, like the next three. Says whether it applied to this one."""
        return self.job.select(self.task).cancel() > 0

    def hold(self) -> bool:
        return self.job.select(self.task).hold() > 0

    def release(self) -> bool:
        return self.job.select(self.task).release() > 0

    def retry(self, **terms: Unpack[Terms]) -> bool:
        return self.job.select(self.task).retry(**terms) > 0


TASK_FIELDS = [field.name for field in dataclasses.fields(Task) if field.name != "job"]


def page(
    job: Job, start: int, states: Iterable[State], within: Ranges | None, deadline: float | None = None
) -> tuple[list[tuple[int, Task]], int | None]:
    """Some tasks from an index on, each with its own, and the index from which to go on."""
    answer = job._link.ask("tasks", deadline, job=job.id, start=start, states=list(states), within=within)
    return [(index, _task(job, fields)) for index, fields in answer["tasks"]], answer["next"]


def _task(job: Job, fields: dict[str, Any]) -> Task:
    fields["params"] = {_decoded(name): _decoded(value) for name, value in fields["params"]}
    fields["result"] = {name: from_json(value) for name, value in fields["result"]}
    return Task(job, *(fields[field] for field in TASK_FIELDS))


def _decoded(text: str) -> str:
    return os.fsdecode(as_bytes(text))


def change(job: Job, verb: str, within: Ranges | None = None, terms: Mapping[str, object] = {}) -> int:
    """Of these tasks, or else of the job. Says to how many tasks it applied."""
    words = [as_text(word) for word in flags(terms)]
    return int(job._link.ask("change", job=job.id, verb=verb, within=within, words=words))


class Tasks:
    """Some of a job's tasks, from `Job.select` or `Job.add`. Which ones is fixed; their state is read anew.

    A change returns when it is on disk, and says to how many tasks it applied.
    """

    def __init__(self, job: Job, ranges: Ranges) -> None:
        self.job, self._ranges = job, ranges

    def __repr__(self) -> str:
        return f"<berth.Tasks: {len(self)} of job {self.job.id}>"

    def __len__(self) -> int:
        return sum(end - start for start, end in self._ranges)

    def __iter__(self) -> Iterator[Task]:
        return self._read(None)

    def _since(self, index: int) -> Ranges:
        return [(max(start, index), end) for start, end in self._ranges if end > index]

    def _read(self, deadline: float | None) -> Iterator[Task]:
        start: int | None = 0
        while start is not None and (ranges := self._since(start)):
            tasks, start = page(self.job, ranges[0][0], (), ranges, deadline)
            yield from (task for _, task in tasks)

    def wait(self, timeout: float | None = None, *, check: bool = False) -> list[Task]:
        """Returns them in order once all have finished, whatever the rest of the job does.

        Raises `TimeoutError` after `timeout` seconds. With `check`, one that did not succeed is a `JobError`.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._await_ends(deadline)
            tasks = list(self._read(deadline))
            # One may have been retried in the meantime.
            if all(task.state in FINAL for task in tasks):
                break
        if check and (setback := next((task for task in tasks if task.state != "succeeded"), None)):
            raise JobError(setback.why())
        return tasks

    def _await_ends(self, deadline: float | None) -> None:
        link, id, first = self.job._link, self.job.id, 0
        with link.listen(lambda job, _: job == id) as listener:
            while True:
                began = time.monotonic()
                if (first := link.ask("unfinished", deadline, job=id, within=self._since(first))) is None:
                    return
                rest(time.monotonic() - began)
                listener.wait_until(deadline, f"tasks of job {id}")

    def rows(self) -> list[dict[str, Any]]:
        """As `Job.rows`, for these tasks."""
        return rows(self)

    def cancel(self) -> int:
        """Cancels waiting tasks, which then never start, and has running ones ended."""
        return change(self.job, "cancel", self._ranges)

    def hold(self) -> int:
        """Keeps them from starting until they are released."""
        return change(self.job, "hold", self._ranges)

    def release(self) -> int:
        return change(self.job, "release", self._ranges)

    def retry(self, **terms: Unpack[Terms]) -> int:
        """Runs those again that have ended without success, and what was skipped because of them."""
        return change(self.job, "retry", self._ranges, terms)
