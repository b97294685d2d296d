"""A process for one call, and the files by which that is handed over.

A call has a folder of its own:

    waiting          its `Setup` and its `Call`
    started          the same file, once an attempt has claimed it; cancelling removes `waiting`,
                     so exactly one of the two succeeds
    value.RANK       what the function returned, packed
    error.ATTEMPT    any other answer
    part.*           the large parts of these two
"""

from __future__ import annotations

import itertools
import marshal
import os
import sys
from collections.abc import Sequence
from typing import Any

from . import answers, packing
from .stage import Call, Setup, Stage

WAITING, STARTED = "waiting", "started"


def error_file(folder: str, attempt: int) -> str:
    return f"{folder}/error.{attempt}"


def main(folder: str, has_ranks: str = "") -> None:
    rank = int(os.environ["BERTH_RANK"]) if has_ranks else 0
    attempt, numbers = int(os.environ["BERTH_ATTEMPT"]), itertools.count()

    def write(parts: Sequence[Any]) -> str:
        packing.write_new(path := f"{folder}/part.{attempt}.{rank}.{next(numbers)}", parts)
        return path

    try:
        os.rename(f"{folder}/{WAITING}", f"{folder}/{STARTED}")
    except FileNotFoundError:
        if not os.path.exists(f"{folder}/{STARTED}"):
            sys.exit(f"the call in {folder} was cancelled, or this node does not see that folder")
    setup, call = packing.load(f"{folder}/{STARTED}")
    stage = Stage(Setup(*setup))
    kind, packed = answer = stage.initialize(write) or stage.answer(Call(*call), write)
    # Each file appears whole or not at all.
    if kind == answers.VALUE:
        os.replace(write([marshal.dumps(packed)]), packing.value_file(folder, rank))
        return
    # Of several ranks, the first to fail has the cause.
    if not os.path.exists(error_file(folder, attempt)):
        os.replace(write([marshal.dumps(answer)]), error_file(folder, attempt))
    if has_ranks:
        # MPI's exit handler would wait for the other ranks, which wait for us.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    sys.exit(1)
