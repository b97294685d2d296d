"""Each pool behind one interface, used in its own best ordinary way. None of them is given chunks.

A pool imports its library when it starts, so that its process holds no other.
"""

from __future__ import annotations

import abc
import concurrent.futures
import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Function = Callable[..., Any]
LOOPBACK = "127.0.0.1"


class Pool(abc.ABC):
    """So many worker processes of one thread each."""

    title: str
    can_put = False
    # The calls that are submitted before any is waited for. Enough to hide the first one's round trip.
    batch = 5000

    @abc.abstractmethod
    def __init__(self, workers: int, folder: Path) -> None:
        """`folder` is for its logs and sockets."""

    @abc.abstractmethod
    def submit(self, function: Function, *arguments: object) -> Any: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def call(self, function: Function, number: int) -> Any:
        return self.submit(function, number).result()

    def call_each(self, function: Function, numbers: Sequence[int], *same: object) -> list[Any]:
        """Submits `function(*same, number)` for all numbers, and then waits for the values."""
        futures = [self.submit(function, *same, number) for number in numbers]
        return [future.result() for future in futures]

    def put(self, value: object) -> object:
        """What stands for `value` as an argument. The pool may free it once that is dropped."""
        raise NotImplementedError


class Berth(Pool):
    title = "Berth"
    can_put = True
    reuse = True

    def __init__(self, workers: int, folder: Path) -> None:
        import berth

        # Its instance has all cores, and records every call under the home folder.
        self.executor = berth.Executor(reuse=self.reuse)
        if self.executor._max_workers != workers:
            raise RuntimeError(f"Berth has {self.executor._max_workers} cores here, not {workers}")

    def submit(self, function: Function, *arguments: object) -> Any:
        return self.executor.submit(function, *arguments)

    def put(self, value: object) -> object:
        return self.executor.put(value)

    def close(self) -> None:
        self.executor.shutdown()


class FreshBerth(Berth):
    title = "Berth, no `reuse`"
    reuse = False
    # Each call starts an interpreter.
    batch = 40


class ProcessPool(Pool):
    title = "ProcessPool"

    def __init__(self, workers: int, folder: Path) -> None:
        self.executor = concurrent.futures.ProcessPoolExecutor(workers)

    def submit(self, function: Function, *arguments: object) -> Any:
        return self.executor.submit(function, *arguments)

    def close(self) -> None:
        self.executor.shutdown()


class Dask(Pool):
    title = "Dask"
    can_put = True

    def __init__(self, workers: int, folder: Path) -> None:
        import distributed

        self.cluster = distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=None,
            local_directory=str(folder),
            silence_logs=logging.ERROR,
        )
        self.client = distributed.Client(self.cluster)

    def submit(self, function: Function, *arguments: object) -> Any:
        return self.client.submit(function, *arguments, pure=False)

    def call_each(self, function: Function, numbers: Sequence[int], *same: object) -> list[Any]:
        columns = [[argument] * len(numbers) for argument in same]
        return list(self.client.gather(self.client.map(function, *columns, numbers, pure=False)))

    def put(self, value: object) -> object:
        # Straight to every worker, and without the time for a hash.
        return self.client.scatter(value, broadcast=True, direct=True, hash=False)

    def close(self) -> None:
        self.client.close()
        self.cluster.close()


class Parsl(Pool):
    title = "Parsl"

    def __init__(self, workers: int, folder: Path) -> None:
        import parsl

        # Its debug log and its encryption are on by default, and both cost time.
        executor = parsl.HighThroughputExecutor(
            address=LOOPBACK, max_workers_per_node=workers, encrypted=False
        )
        # Its workers start only after a first `strategy_period`, which is 5 s by default.
        config = parsl.Config(
            [executor], run_dir=str(folder), strategy_period=0.5, initialize_logging=False, usage_tracking=0
        )
        self.kernel = parsl.load(config)
        self.app = functools.cache(parsl.python_app)

    def submit(self, function: Function, *arguments: object) -> Any:
        return self.app(function)(*arguments)

    def close(self) -> None:
        self.kernel.cleanup()


class Ray(Pool):
    title = "Ray"
    can_put = True

    def __init__(self, workers: int, folder: Path) -> None:
        # Without this file at home, Ray asks the clouds' metadata services, even with its statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        # The last one keeps it to loopback, on Linux too.
        os.environ.update(
            HOME=str(folder), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        import ray

        ray.init(
            "local",
            num_cpus=workers,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )
        self.ray = ray
        self.remote = functools.cache(ray.remote)

    def submit(self, function: Function, *arguments: object) -> Any:
        return self.remote(function).remote(*arguments)

    def call(self, function: Function, number: int) -> Any:
        return self.ray.get(self.submit(function, number))

    def call_each(self, function: Function, numbers: Sequence[int], *same: object) -> list[Any]:
        return list(self.ray.get([self.submit(function, *same, number) for number in numbers]))

    def put(self, value: object) -> object:
        return self.ray.put(value)

    def close(self) -> None:
        self.ray.shutdown()


POOLS: dict[str, type[Pool]] = {
    "berth": Berth,
    "fresh": FreshBerth,
    "processpool": ProcessPool,
    "dask": Dask,
    "parsl": Parsl,
    "ray": Ray,
}
