"""Python functions as tasks, on this machine or on every node of the allocation that this runs in."""

import os
import random

import berth

THROWS = 100_000


def hits(seed: int) -> int:
    chance = random.Random(seed)
    return sum(chance.random() ** 2 + chance.random() ** 2 < 1 for _ in range(THROWS))


def estimate(counts: list[int]) -> float:
    return 4 * sum(counts) / (len(counts) * THROWS)


with berth.Executor(reuse=True, time_limit="5m") as pool:
    print(list(pool.map(pow, range(5), [2] * 5)))

    # Futures stand for their values, so `estimate` starts when all the others have finished.
    counts = [pool.submit(hits, seed) for seed in range(8)]
    print(f"pi is about {pool.submit(estimate, counts).result():.1f}")

    # Options for one call: here, a whole node.
    cpus = pool.options(cores="all").submit(os.sched_getaffinity, 0)
    print("a call with all cores may use CPUs", sorted(cpus.result()))

    try:
        pool.submit(int, "ten").result()
    except ValueError as error:
        print("the call raised:", error)
