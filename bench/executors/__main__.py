"""Runs Berth's executor beside others, with as many workers as cores, and prints the medians as Markdown."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from . import measure, report
from .measure import Figures
from .pools import POOLS

ROWS = ("start", "rate", "trip", "array", "million")
# The fewest whose median leaves out a disturbed one.
ROUNDS = 3


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/python", description=__doc__)

    def add_list(flag: str, known: Collection[str], note: str) -> None:
        def names(text: str) -> list[str]:
            if unknown := set(text.split(",")) - set(known):
                raise argparse.ArgumentTypeError(f"unknown: {', '.join(sorted(unknown))}")
            return [name for name in known if name in text.split(",")]

        parser.add_argument(flag, type=names, default=list(known), help=f"some of {','.join(known)}; {note}")

    add_list("--pools", POOLS, "fresh is Berth without reuse")
    add_list("--rows", ROWS, "million is for berth alone, and runs once")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="default: %(default)s")
    parser.add_argument("--calls", type=int, default=1_000_000, help="of the row million")
    # Makes this the process of one pool, which writes its figures to that file.
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.rounds < 1 or given.calls < len(measure.TENTHS):
        parser.error("it takes at least one round and ten calls")
    if given.rows == ["million"] and "berth" not in given.pools:
        parser.error("the row million needs the pool berth")
    return given


def cores() -> int:
    """The threads of a core count as one, as they do for Berth."""
    folders = (Path(f"/sys/devices/system/cpu/cpu{cpu}/topology") for cpu in os.sched_getaffinity(0))
    return len({(folder / "thread_siblings_list").read_text() for folder in folders})


def check_surroundings() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this through bench/python, which gives it a network of its own")
    state = Path.home() / ".berth"
    words = ["stat", "--file-system", "--format=%T", str(state if state.exists() else state.parent)]
    if subprocess.check_output(words, text=True).strip() in ("tmpfs", "ramfs"):
        sys.exit(f"{state} is in memory, but Berth is to be measured with its record on disk")


def in_own_process(name: str, rows: list[str], calls: int) -> Figures:
    with tempfile.NamedTemporaryFile("r") as file:
        flags = [f"--pools={name}", f"--rows={','.join(rows)}", f"--calls={calls}", f"--write={file.name}"]
        # What a pool prints stays out of the tables.
        if subprocess.call([sys.executable, "-m", "executors", *flags], stdout=sys.stderr):
            sys.exit(f"{name} has failed")
        figures: Figures = json.load(file)
    print(f"{name}:", "; ".join(f"{row} {report.text(x)}" for row, x in figures.items()), file=sys.stderr)
    return figures


def medians_of(pools: list[str], rows: list[str], rounds: int, calls: int) -> dict[str, Figures]:
    """The pools take turns, so that a slow minute of the machine falls on all of them."""
    taken: dict[str, list[Figures]] = {name: [] for name in pools}
    for round in range(rounds):
        for name in reversed(pools) if round % 2 else pools:
            taken[name].append(in_own_process(name, rows, calls))
    return {
        name: {row: statistics.median(figures[row] for figures in each) for row in each[0]}
        for name, each in taken.items()
    }


def heading(rounds: int) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {metadata.version(name.lower())}" for name in ("Dask", "Parsl", "Ray"))
    return (
        f"{cores()} workers each, on {model[1] if model else platform.machine()}. "
        f"Python {platform.python_version()}, {versions}.\n"
        f"Medians of {rounds} rounds. In brackets, a figure divided by Berth's."
    )


def main() -> None:
    given = arguments()
    check_surroundings()
    rows = [row for row in given.rows if row != "million"]
    if given.write:
        [name] = given.pools
        figures = measure.one_round(name, cores(), rows) if rows else measure.long_map(cores(), given.calls)
        given.write.write_text(json.dumps(figures))
        return
    medians = medians_of(given.pools, rows, given.rounds, given.calls) if rows else {}
    has_long_map = "million" in given.rows and "berth" in given.pools
    long = in_own_process("berth", ["million"], given.calls) if has_long_map else {}
    parts = [
        heading(given.rounds),
        report.comparison(medians),
        report.long_map(long, given.calls),
        report.targets(medians, long, given.calls),
    ]
    print("\n\n".join(filter(None, parts)))


# Dask's workers import this module again.
if __name__ == "__main__":
    main()
