"""What the workers run. Every pool imports it by name, so it imports nothing slow."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any

from . import memory

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Longer than any pool takes to start a worker.
PATIENCE_S = 120
MEETING_POLL_S = 0.005


def echo(number: int) -> int:
    """The empty call. Its value shows that no answer was lost or swapped."""
    return number


def meet(folder: str, workers: int, _number: int) -> int:
    """Returns its pid once so many processes are in this call."""
    with open(f"{folder}/{os.getpid()}", "x"):
        deadline = time.monotonic() + PATIENCE_S
        while len(os.listdir(folder)) < workers:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the pool does not run {workers} calls at a time")
            time.sleep(MEETING_POLL_S)
    return os.getpid()


def read_few(array: NDArray[Any], number: int) -> int:
    return int(array[number] + array[len(array) // 2] + array[-1])


def read_all(array: NDArray[Any], number: int) -> int:
    return int(array.sum()) + number


def hold(array: NDArray[Any], folder: str, workers: int, number: int) -> tuple[int, memory.Backing]:
    """Reads all of it, and says where its pages are while every other worker has it too."""
    total = read_all(array, number)
    meet(folder, workers, number)
    return total, memory.backing(array.ctypes.data, array.nbytes)
