"""The measurements of one pool in one round. Every value of every call is checked."""

from __future__ import annotations

import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from . import calls, memory
from .pools import POOLS, Berth, Function, Pool

Figures = dict[str, float]

# A fast pool repeats its work until this has passed, so that one hiccup does not decide its figure.
RATE_S, ROUND_TRIP_S = 2.0, 1.0
# Of a batch. It fills the caches of imports and functions.
WARM_UP_SHARE = 10
ARRAY_BYTES = 200_000_000
ARRAY_CALLS = 20
# Enough to travel as a large array does, and to have NumPy imported in every worker.
WARM_UP_ARRAY_BYTES = 2_000_000
# Pools free an array in the background, which is no part of the next one's time.
FREEING_S = 0.2
TENTHS = range(1, 11)


def check(values: object, expected: object) -> None:
    if values != expected:
        raise RuntimeError(f"wrong values: {values!r:.200} in place of {expected!r:.200}")


@contextlib.contextmanager
def started(name: str, workers: int) -> Iterator[Pool]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        contextlib.closing(POOLS[name](workers, Path(folder))) as pool,
    ):
        yield pool


def one_round(name: str, workers: int, rows: list[str]) -> Figures:
    start = time.perf_counter()
    with started(name, workers) as pool:
        check(pool.call(calls.echo, 1), 1)
        figures = {"start": time.perf_counter() - start} if "start" in rows else {}
        warm_up(pool, workers)
        if "trip" in rows:
            figures["trip"] = round_trip_ms(pool)
        if "rate" in rows:
            figures["rate"] = calls_a_second(pool)
        if "array" in rows and pool.can_put:
            figures.update(shared_array(pool, workers))
    return figures


def warm_up(pool: Pool, workers: int) -> None:
    """Also shows that the pool has all its workers."""
    with tempfile.TemporaryDirectory() as folder:
        check(len(set(pool.call_each(calls.meet, range(workers), folder, workers))), workers)
    numbers = list(range(pool.batch // WARM_UP_SHARE))
    check(pool.call_each(calls.echo, numbers), numbers)


def round_trip_ms(pool: Pool) -> float:
    times: list[float] = []
    end = time.perf_counter() + ROUND_TRIP_S
    while (start := time.perf_counter()) < end:
        value = pool.call(calls.echo, len(times))
        times.append(time.perf_counter() - start)
        check(value, len(times) - 1)
    return statistics.median(times) * 1000


def calls_a_second(pool: Pool) -> float:
    done, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < RATE_S:
        numbers = list(range(done, done + pool.batch))
        check(pool.call_each(calls.echo, numbers), numbers)
        done += pool.batch
    return done / spent


def shared_array(pool: Pool, workers: int) -> Figures:
    import numpy

    # No two arrays are equal, so a pool cannot find that it has one already.
    firsts = itertools.count()

    def new_array(size: int) -> numpy.typing.NDArray[numpy.int64]:
        time.sleep(FREEING_S)
        first = next(firsts)
        return numpy.arange(first, first + size // numpy.int64().itemsize, dtype=numpy.int64)

    def seconds(function: Function) -> float:
        array = new_array(ARRAY_BYTES)
        expected = [function(array, number) for number in range(ARRAY_CALLS)]
        start = time.perf_counter()
        shared = pool.put(array)
        values = pool.call_each(function, range(ARRAY_CALLS), shared)
        spent = time.perf_counter() - start
        check(values, expected)
        return spent

    def copies(size: int) -> float:
        array = new_array(size)
        with tempfile.TemporaryDirectory() as folder:
            totals, backings = zip(
                *pool.call_each(calls.hold, range(workers), pool.put(array), folder, workers)
            )
        check(list(totals), [calls.read_all(array, number) for number in range(workers)])
        return memory.distinct_bytes(list(backings)) / size

    copies(WARM_UP_ARRAY_BYTES)
    # The first large one is stated apart: a pool that keeps its own store touches that memory only then.
    return {
        "first": seconds(calls.read_few),
        "few": seconds(calls.read_few),
        "sum": seconds(calls.read_all),
        "copies": copies(ARRAY_BYTES),
    }


def long_map(workers: int, count: int) -> Figures:
    """For Berth alone: the rate in each tenth of so many calls, and the peak memory of its processes."""
    figures = {}
    with started("berth", workers) as pool:
        assert isinstance(pool, Berth)
        warm_up(pool, workers)
        done, start = 0, time.perf_counter()
        values = pool.executor.map(calls.echo, iter(range(count)))
        for tenth in TENTHS:
            numbers = range(done, count * tenth // len(TENTHS))
            for number in numbers:
                check(next(values), number)
            now = time.perf_counter()
            figures[f"tenth {tenth}"] = len(numbers) / (now - start)
            done, start = numbers.stop, now
        check(list(values), [])
        ours = dict(memory.children(os.getpid()))
        [server] = [pid for pid, words in ours.items() if "__instance" in words]
        figures["python"] = memory.peak_mib([os.getpid()])
        figures["helpers"] = memory.peak_mib(ours.keys() - {server})
        figures["server"] = memory.peak_mib([server])
    return figures
