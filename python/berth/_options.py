"""Keyword arguments as flags: `time_limit="2h"` is `--time-limit=2h`.

Only `berth` knows what options there are. The classes here are for editors and type checkers, and a test
compares them with its `--help`.
"""

from __future__ import annotations

import datetime
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict, Union

from ._errors import UsageError
from ._job import Job

Word = Union[str, bytes, "os.PathLike[str]", float]
File = Union[str, "os.PathLike[str]"]
Amount = Union[float, Literal["all"]]
Duration = Union[str, datetime.timedelta]


class Request(TypedDict, total=False):
    cores: Amount | None
    cpus: Amount | None
    gpus: Amount | None
    mem: str | None
    resource: Mapping[str, Amount] | None
    place: Literal["compact", "numa", "spread"] | None


class CommandOptions(Request, total=False):
    no_placeholders: bool
    bind: Literal["cores", "threads", "none"] | None
    threads_per_core: int | None
    show_affinity: bool
    columns: int | None
    ranks: int | None
    ranks_per_node: int | None
    nodes: int | None
    launcher: Literal["auto", "openmpi", "hydra", "srun", "pals", "none"] | None
    launcher_command: File | None
    launcher_arg: Iterable[str] | None
    visible_gpus: Literal["own", "task"] | None
    nest: bool
    time_request: Duration | None
    work: float | None
    warn: str | None
    time_limit: Duration | None
    grace: Duration | None
    leftovers: Literal["end", "wait"] | None
    mem_limit: str | None
    retries: int | None
    max_requeues: int | None
    priority: int | None
    cwd: File | None
    env: Mapping[str, Word] | None
    stdout: File | None
    stderr: File | None


class TaskOptions(CommandOptions, total=False):
    shell: str | None
    shell_program: File | None
    no_header: bool
    array: str | Iterable[int] | None
    each_line: File | Iterable[Word] | None
    commands: File | Iterable[str] | None
    table: File | Iterable[Mapping[str, Word]] | None
    max_fails: int | None
    max_running: int | None


class CallOptions(CommandOptions, total=False):
    name: str | None
    after: Job | int | Iterable[Job | int] | None
    export: str | Iterable[str] | None


class JobOptions(TaskOptions, CallOptions, total=False):
    workflow: File | None
    snapshot: bool


class WorkerOptions(TypedDict, total=False):
    hosts: str | Iterable[str] | None
    local: bool
    resource_set: File | None
    use_cpus: str | Iterable[int] | None
    use_mem: str | None
    smt: bool
    provide: Mapping[str, float | Iterable[Word]] | None
    prefer: Literal["low", "high"] | None
    topology: File | None
    lifetime: Duration | None
    cpu_budget: Duration | None
    power: float | Literal["measure"] | None
    margin: float | None
    idle_timeout: Duration | None
    reconnect: Duration | None


# Of these, a list is one value with commas. Any other option is repeated for each item.
COMMA_LISTS = {"array", "export", "hosts", "use_cpus"}


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, os.PathLike))


def word(value: object) -> str:
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, Job):
        return str(value.id)
    # Every kind of number, also NumPy's.
    if hasattr(value, "__float__") and not is_collection(value):
        return str(value)
    raise TypeError(f"expected a string, a path or a number, not {value!r}")


def command_words(command: Iterable[Word]) -> list[str]:
    if not is_collection(command):
        raise TypeError(f"a command is a list of words; for shell code, write shell={str(command)!r}")
    return [word(each) for each in command]


def values(key: str, value: Any) -> list[str]:
    """One for each time that the flag is given."""
    if key == "array" and isinstance(value, int):
        raise UsageError(f"array takes ids and not their number; write range({value}) or [{value}]")
    if isinstance(value, Mapping):
        return [f"{word(name)}={_assigned(key, item)}" for name, item in value.items()]
    if not is_collection(value):
        return [word(value)]
    if key not in COMMA_LISTS:
        return [word(item) for item in value]
    if key == "array" and isinstance(value, range) and value and value.step > 0:
        return [f"{value[0]}-{value[-1]}:{value.step}"]
    if listed := ",".join(map(word, value)):
        return [listed]
    if key == "export":
        return ["none"]
    raise UsageError(f"{key} is empty")


def _assigned(key: str, value: Any) -> str:
    return f"[{','.join(map(word, value))}]" if key == "provide" and is_collection(value) else word(value)


def given(options: Mapping[str, object]) -> dict[str, Literal[True] | list[str]]:
    """By the flag's name: its values, or `True` if it takes none. `None` and `False` leave it out."""
    return {
        key.replace("_", "-"): True if value is True else values(key, value)
        for key, value in options.items()
        if value is not None and value is not False
    }


def flags(options: Mapping[str, object]) -> list[str]:
    words = []
    for name, listed in given(options).items():
        words += [f"--{name}"] if listed is True else [f"--{name}={each}" for each in listed]
    return words
