"""Jobs and their tasks, once they are submitted."""

from __future__ import annotations

import bisect
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from . import _progress
from ._errors import JobError, UsageError
from ._events import rest
from ._inputs import Inputs
from ._link import Link, as_bytes, as_text, invocation
from ._options import ByName, Numbered, Sources, State, Terms, Word, flags, is_collection, word
from ._rows import rows
from ._task import END, FINAL, Task, Tasks, change, page

if TYPE_CHECKING:
    from typing_extensions import Unpack

# As many as fit in a page of 2,000 tasks. What lies beyond them is found by a later look.
RANGES_PER_PAGE = 1000


class Job(Numbered):
    """A job on the server. Every property asks anew.

    Where a method takes a `task`, that is its number, or in a graph also `NAME` or `NAME[ID]`.
    """

    def __init__(self, link: Link, id: int) -> None:
        self._link, self.id = link, id
        # If it had finished at the last look. A notebook shows that once the client is closed.
        self._final_summary: Any = None

    def __repr__(self) -> str:
        return f"<berth.Job {self.id}>"

    def _repr_html_(self) -> str | None:
        return _progress.still(self)

    def _ipython_display_(self) -> None:
        _progress.show(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self._link.dir, self.id) == (other._link.dir, other.id)

    def __hash__(self) -> int:
        return hash(self.id)

    def _summary(self, deadline: float | None = None, *, awaited: bool = False) -> Any:
        """If it is `awaited`, it is an error that no server will ever finish it."""
        summary = self._link.ask("job", deadline, job=self.id, awaited=awaited)
        self._final_summary = summary if summary["state"] in FINAL else None
        return summary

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

    @property
    def open(self) -> bool:
        """Whether it takes more tasks. Until it is closed it does not finish."""
        return bool(self._summary()["open"])

    @property
    def held(self) -> bool:
        return bool(self._summary()["held"])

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
        """Yields each task once, as it finishes in any state. `timeout` is for all of them together.

        For an open job it goes on until that is closed. `rows` gives a table.
        """
        deadline, seen = None if timeout is None else time.monotonic() + timeout, 0
        unseen = _Ranges(END)
        with self._link.listen(lambda job, _: job == self.id) as listener:
            while True:
                summary = self._summary(deadline, awaited=True)
                counts = summary["counts"]
                finished, look_s = sum(counts[state] for state in FINAL), 0.0
                start: int | None = 0
                while seen < finished and start is not None and (ranges := unseen.since(start)):
                    began = time.monotonic()
                    tasks, start = page(self, ranges[0][0], FINAL, ranges, deadline)
                    look_s += 0 if tasks else time.monotonic() - began
                    for index, task in tasks:
                        unseen.remove(index)
                        seen += 1
                        yield task
                if seen >= sum(counts.values()) and not summary["open"]:
                    return
                rest(look_s)
                listener.wait_until(deadline, f"job {self.id}")

    def tasks(self, *states: State) -> Iterator[Task]:
        """Yields its tasks in order, as they are now: all, or those in one of these states."""
        start: int | None = 0
        while start is not None:
            tasks, start = page(self, start, states, None)
            yield from (task for _, task in tasks)

    def task(self, task: int | str) -> Task:
        """One task, as it is now."""
        if len(tasks := self.select(task)) != 1:
            raise UsageError(f"`{task}` stands for {len(tasks)} tasks")
        return next(iter(tasks))

    def select(
        self,
        tasks: int | str | Iterable[int | Task] | None = None,
        *,
        state: State | Iterable[State] | None = None,
        outcome: str | Iterable[str] | None = None,
        where: ByName | None = None,
    ) -> Tasks:
        """The tasks that are named, as in `"1-10,20"`, or else all, if they now pass every filter.

        `where` compares parameters as text. Of a list, any one will do.
        """
        if tasks is None or isinstance(tasks, str):
            named = tasks
        elif not (named := ",".join(map(self._number, tasks if isinstance(tasks, Iterable) else [tasks]))):
            return Tasks(self, [])
        words = [as_text(each) for each in flags({"state": state, "outcome": outcome, "where": where})]
        return Tasks(self, self._link.ask("choose", job=self.id, tasks=named, words=words))

    def _number(self, task: int | Task) -> str:
        if isinstance(task, Task) and task.job != self:
            raise UsageError(f"task {task.job.id}.{task.task} is not of job {self.id}")
        return word(task.task if isinstance(task, Task) else task)

    def rows(self) -> list[dict[str, Any]]:
        """A flat dict for each task, in order and as it is now, which `pandas.DataFrame` takes.

        The keys are the columns of `berth results --csv`: parameters, results, state and times.
        """
        return rows(self.tasks())

    def output(self, task: int | str | None = None, *, stderr: bool = False) -> str:
        """What one task, or else all in order, has written so far. Bytes that are not UTF-8 are replaced."""
        return b"".join(self.read(task, stderr=stderr)).decode(errors="replace")

    def read(self, task: int | str | None = None, *, stderr: bool = False) -> Iterator[bytes]:
        """The same as exact bytes, in pieces of about a megabyte."""
        cursor = (0, 0)
        while cursor:
            page = self._link.ask("output", what=self._name_of(task), stderr=stderr, cursor=cursor)
            cursor = page["has_more"] and page["cursor"]
            if page["bytes"]:
                yield as_bytes(page["bytes"])

    def why(self, task: int | str | None = None) -> str:
        """Says why the job or the task waits or failed."""
        return str(self._link.ask("why", what=self._name_of(task)))

    def cancel(self) -> None:
        """Cancels waiting tasks, and has running ones ended. `wait` returns when they are gone."""
        self._link.ask("cancel", jobs=[self.id])

    def add(self, *entries: Word | Mapping[str, Word], **sources: Unpack[Sources]) -> Tasks:
        """Gives an open job more tasks: one for each entry or dict of parameters, or those of a source."""
        options: dict[str, Any] = {key: value for key, value in sources.items() if value is not None}
        if entries:
            key = "table" if isinstance(entries[0], Mapping) else "each_line"
            if key in options:
                raise UsageError(f"give only one of entries and {key}")
            if key == "each_line" and is_collection(entries[0]):
                raise TypeError("each entry is an argument of its own; write add(*entries)")
            options[key] = entries
        with Inputs() as inputs:
            words = flags(inputs.with_files(options))
            # As `add(*points)` is when there are none.
            if not words:
                return Tasks(self, [])
            return Tasks(self, self._link.ask("add", job=self.id, invocation=invocation(words)))

    def close(self) -> None:
        """Says that an open job gets no more tasks, so that it can finish."""
        change(self, "close")

    def hold(self) -> None:
        """Running tasks go on, and no other starts until `release`."""
        change(self, "hold")

    def release(self) -> None:
        """Undoes `hold`. Tasks that are held on their own stay so."""
        change(self, "release")

    def set(self, **terms: Unpack[Terms]) -> None:
        """Changes the priority, limits or requests of the attempts that have not started."""
        change(self, "set", None, terms)

    def retry(
        self,
        *,
        state: State | Iterable[State] | None = None,
        outcome: str | Iterable[str] | None = None,
        where: ByName | None = None,
        **terms: Unpack[Terms],
    ) -> int:
        """Runs again what has ended without success and passes the filters, and what was skipped for it.

        `terms` are new requests and limits for those. Says how many tasks run again.
        """
        if state is None and outcome is None and where is None:
            return change(self, "retry", None, terms)
        setbacks = [each for each in FINAL if each != "succeeded"]
        return self.select(state=setbacks if state is None else state, outcome=outcome, where=where).retry(
            **terms
        )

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
