"""Tasks as flat rows, with the columns of `berth results --csv`."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ._process import log

if TYPE_CHECKING:
    from ._task import Task

# As JSON has them, so `007` and `1_0` are not.
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Numbers that JSON lacks, and which so arrive as text.
NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)", re.IGNORECASE | re.ASCII)

Columns = dict[str, list[Any]]


def from_json(text: str) -> Any:
    """What has too many digits or levels for Python stays text, so that it loses no other result."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def rows(some: Iterable[Task]) -> list[dict[str, Any]]:
    tasks = list(some)
    identity, fate = _own(tasks, "task", "name"), _own(tasks, "state", "wall_s", "cpu_s", "result_error")
    params, results = _columns([task.params for task in tasks]), _columns([task.result for task in tasks])
    table, taken = dict(identity), {*identity, *fate}
    for name, texts in params.items():
        table[_heading("params", name, taken, {*table, *params})] = _parameters(texts)
    taken |= {*table, *params}
    for name, values in results.items():
        table[_heading("result", name, taken, {*table, *results})] = _results(values)
    table.update(fate)
    if flawed := [task for task in tasks if task.result_error]:
        first, more = flawed[0], f"; so are {len(flawed) - 1} more" if flawed[1:] else ""
        log.warning(
            "the result of task %d.%d is left out: %s%s", first.job.id, first.task, first.result_error, more
        )
    return [dict(zip(table, cells)) for cells in zip(*table.values())]


def _own(tasks: list[Task], *names: str) -> Columns:
    def cell(task: Task, name: str) -> Any:
        # One that is to run again has no times yet.
        return None if name.endswith("_s") and task.state == "waiting" else getattr(task, name)

    columns = {name: [cell(task, name) for task in tasks] for name in names}
    return {
        name: cells for name, cells in columns.items() if name not in ("name", "result_error") or any(cells)
    }


def _columns(records: list[dict[str, Any]]) -> Columns:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _heading(group: str, name: str, taken: set[str], others: set[str]) -> str:
    """A name that is taken gets its group's before it, until it hides no other column."""
    if name in taken:
        while name in taken or name in others:
            name = f"{group}.{name}"
    return name


def _parameters(texts: list[str | None]) -> list[Any]:
    """Numbers if all are, and no two values become one, as the versions 1.1 and 1.10 would."""
    numbers = {text: _number(text) for text in set(texts) if text}
    if not numbers or None in numbers.values() or len(set(numbers.values())) < len(numbers):
        return texts
    return [numbers[text] if text else None for text in texts]


def _number(text: str) -> float | None:
    value = from_json(text) if NUMBER.fullmatch(text) else None
    return value if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)) else None


def _results(values: list[Any]) -> list[Any]:
    """One run that has diverged must not turn a column of numbers into text."""
    if all(NOT_FINITE.fullmatch(value) for value in values if isinstance(value, str)):
        return [float(value) if isinstance(value, str) else value for value in values]
    return values
