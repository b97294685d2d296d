"""Graphs of tasks. Each is submitted as the workflow file that says the same."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ._errors import UsageError
from ._inputs import LISTS, Inputs
from ._options import Request, TaskOptions, Word, command_words, given, is_collection

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Graph:
    """Tasks that need each other. `Client.submit` takes it in place of a command."""

    def __init__(self) -> None:
        # By name: what is ready for the file, and the sources of entries, which need files of their own.
        self._tasks: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}

    def add(
        self,
        name: str,
        command: Iterable[Word] | None = None,
        *,
        needs: str | Iterable[str] = (),
        needs_each: str | Iterable[str] = (),
        needs_any: str | Iterable[str] = (),
        alternatives: Iterable[Request] = (),
        **options: Unpack[TaskOptions],
    ) -> str:
        """Adds a task or an array, and returns its name, for the `needs` of others.

        With `needs_each` task i waits for task i of an earlier array; `needs_any` takes any outcome.
        `alternatives` are requests to use where there is no room for its own, such as `{"cores": 16}`.
        """
        if name in self._tasks:
            raise UsageError(f"the graph already has a task named `{name}`")
        sources = {key: _kept(value) for key, value in options.items() if key in (*LISTS, "null")}
        table: dict[str, Any] = {"name": name}
        for key, others in (("needs", needs), ("needs-each", needs_each), ("needs-any", needs_any)):
            if names := [others] if isinstance(others, str) else list(others):
                table[key] = names
        table.update(given({key: value for key, value in options.items() if key not in sources}))
        if command is not None:
            table["command"] = command_words(command)
        if requests := [given(request) for request in alternatives]:
            table["or"] = requests
        self._tasks[name] = (table, sources)
        return name

    def _write(self, inputs: Inputs) -> str:
        if not self._tasks:
            raise UsageError("the graph has no task")
        names = list(self._tasks)
        # The first task is on line 2.
        with inputs.file(lambda line: f"task `{names[line - 2]}`" if line else "the graph") as file:
            file.write("task = [\n")
            for table, sources in self._tasks.values():
                file.write(_toml({**table, **given(inputs.with_files(sources))}) + ",\n")
            file.write("]\n")
            return file.name


def _kept(value: Any) -> Any:
    """A graph can be submitted twice, and a generator read only once."""
    return list(value) if is_collection(value) else value


def _toml(value: object) -> str:
    """On one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    # A string is written as in JSON, except that DEL needs an escape.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
