"""Calls import this too, so it must not import pytest, which is slow."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
# So many cores on any machine. Tasks run unbound.
ONE, FOUR = "core:1 pu:1", "core:4 pu:1"
GATE = "until [ -e go ]; do sleep 0.02; done"
# Only a failing test waits this long.
PATIENCE_S = 120


class Slotted(Exception):
    """As NumPy's `AxisError`. A class that travels by value loses its slots, so it is here."""

    __slots__ = ("step",)

    def __init__(self, step, reason):
        self.step = step


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return found


def gate(value=None):
    """Says that it runs, and returns once the file `go` exists."""
    Path(f"started.{os.environ['BERTH_JOB']}").touch()
    until(Path("go").exists)
    return value


def at_gate(future):
    until(Path(f"started.{future.job.id}").exists)
    return future


def cli(*words):
    return subprocess.run(["berth", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def script(code):
    """Starts a Python program in a process group of its own, as a shell would."""
    Path("script.py").write_text("import berth, os, support\n" + textwrap.dedent(code))
    path = f"{os.environ['PYTHONPATH']}:{Path(__file__).parent}"
    return subprocess.Popen(
        [sys.executable, "script.py"],
        env={**os.environ, "PYTHONPATH": path},
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def processes_of(home):
    """The command lines, by pid, of what was started with this home."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"HOME={home}".encode() in (folder / "environ").read_bytes().split(b"\0"):
                found[int(folder.name)] = (folder / "cmdline").read_bytes().split(b"\0")
    return found


def pids(home, word):
    return [pid for pid, words in processes_of(home).items() if word.encode() in words]
