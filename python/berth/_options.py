"""Keyword arguments as flags: `time_limit="2h"` is `--time-limit=2h`.

Only `berth` knows what options there are. The classes here are for editors and type checkers, and a test
compares them with its `--help-all`.
"""

from __future__ import annotations

import datetime
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict, Union

from ._errors import UsageError

Word = Union[str, bytes, "os.PathLike[str]", float]
File = Union[str, "os.PathLike[str]"]
# A number or "all". Like every request, it may also be text with placeholders.
Amount = Union[float, str]
Duration = Union[str, datetime.timedelta]
State = Literal["waiting", "running", "succeeded", "failed", "cancelled", "skipped"]


class Numbered:
    """A `Job`, as far as options care."""

    id: int


Jobs = Union[Numbered, int, str, Iterable[Union[Numbered, int, str]]]
ByName = Mapping[str, Union[Word, Iterable[Word]]]


class Request(TypedDict, total=False):
    cores: Amount | None
    cpus: Amount | None
    gpus: Amount | None
    # A size such as "4G", "all" or "auto".
    mem: str | None
    resource: Mapping[str, Amount] | None
    place: Literal["compact", "numa", "spread"] | None


class AttemptTerms(Request, total=False):
    ranks: int | str | None
    ranks_per_node: int | str | None
    nodes: int | str | None
    time_request: Duration | None
    work: float | str | None
    time_limit: Duration | None
    grace: Duration | None
    mem_limit: str | None
    retries: int | None
    max_requeues: int | None
    max_continues: int | None
    fit: Literal["fill", "strict"] | None
    priority: int | str | None


class Terms(AttemptTerms, total=False):
    """What can be changed after submission."""

    max_fails: int | None
    max_running: int | None
    order: Literal["best", "given"] | None


class Sources(TypedDict, total=False):
    array: str | Iterable[int] | None
    each_line: File | Iterable[Word] | None
    each_file: File | Iterable[File] | None
    commands: File | Iterable[str] | None
    table: File | Iterable[Mapping[str, Word]] | None
    sweep: ByName | str | Iterable[str] | None
    no_header: bool
    null: bool


class CommandOptions(AttemptTerms, total=False):
    no_placeholders: bool
    bind: Literal["cores", "threads", "none"] | None
    threads_per_core: int | None
    show_affinity: bool
    columns: int | None
    launcher: Literal["auto", "builtin", "openmpi", "hydra", "srun", "pals", "none"] | None
    launcher_command: File | None
    launcher_arg: Iterable[str] | None
    label: bool
    visible_gpus: Literal["own", "task"] | None
    nest: bool
    warn: str | None
    resumable: bool
    continue_code: int | None
    leftovers: Literal["end", "wait"] | None
    setup: str | None
    before: str | None
    then: str | None
    template: File | Iterable[File] | None
    stdin: File | None
    cwd: File | None
    env: Mapping[str, Word] | None
    stdout: File | None
    stderr: File | None


class TaskOptions(CommandOptions, Terms, Sources, total=False):
    shell: str | None
    shell_program: File | None
    batch: int | None
    container: File | None
    container_arg: Iterable[str] | None
    scratch: bool
    stage_in: File | Iterable[File] | None
    stage_out: str | Iterable[str] | None


class CallOptions(CommandOptions, total=False):
    name: str | None
    after: Jobs | None
    after_any: Jobs | None
    export: str | Iterable[str] | None


class JobOptions(TaskOptions, CallOptions, total=False):
    workflow: File | None
    snapshot: bool
    after_each: Jobs | None
    open: bool
    stream: bool
    on_finish: str | None
    profile: str | None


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
# An empty list would leave the flag out, which means something else: one task, or all tasks.
NEVER_EMPTY = {"each_file", "after_each", "state", "outcome"}


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, os.PathLike))


def word(value: object) -> str:
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, Numbered):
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
    if key == "sweep" and isinstance(value, Mapping):
        return values(key, [f"{_parameter(name)}={_factor(item)}" for name, item in value.items()])
    if key == "sweep":
        factors = [word(item) for item in value] if is_collection(value) else [word(value)]
        # No command line can have one, and it would split a value in two.
        if any("\0" in factor for factor in factors):
            raise UsageError("a value of sweep has a NUL")
        return factors
    if key == "where" and isinstance(value, Mapping):
        return [f"{_parameter(name)}={each}" for name, item in value.items() for each in _some(name, item)]
    if key in NEVER_EMPTY:
        return _some(key, value)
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


def _some(what: str, value: Any) -> list[str]:
    if listed := [word(item) for item in value] if is_collection(value) else [word(value)]:
        return listed
    raise UsageError(f"{what} is empty")


def _parameter(name: str) -> str:
    if "=" in word(name):
        raise UsageError(f"a parameter's name cannot have a `=`, as {name!r} does")
    return word(name)


def _factor(value: Any) -> str:
    """A string is read as on the command line. Other values arrive as they are."""
    if isinstance(value, str):
        return value
    if isinstance(value, range) and value and value.start >= 0 and value.step > 0:
        return f"{value[0]}-{value[-1]}:{value.step}"
    items = value if is_collection(value) else [value]
    # The last comma keeps a single value from being read as a range.
    return "".join(re.sub(r"[\\,@]", r"\\\g<0>", word(item)) + "," for item in items)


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
