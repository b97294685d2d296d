"""Runs CPython's installed tests of `ProcessPoolExecutor` with Berth's executor in its place.

`test_cpython.py` starts this in a Python that has those tests, and may have no pytest. It uses the
instance in `BERTH_DIR`.
"""

import concurrent.futures
import faulthandler
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import sys
import unittest
from pathlib import Path

import berth
from support import PATIENCE_S

PACKAGE = "test.test_concurrent_futures"
# All of CPython's classes of tests that it runs with a process pool.
MIXINS = (
    "AsCompletedTests",
    "ExecutorDeadlockTest",
    "FailingInitializerMixin",
    "InitializerMixin",
    "ProcessPoolExecutorTest",
    "ProcessPoolShutdownTest",
    "WaitTests",
)
# The tests sleep for most of their time. Each has up to five workers.
AT_ONCE = 8
# These expect something to be over before a sleep or an alarm is, so they get a quiet machine.
RACES = (
    "ProcessPoolExecutorTest.test_map_timeout",
    "WaitTests.test_timeout",
    "WaitTests.test_first_exception",
    "WaitTests.test_first_completed",
    "WaitTests.test_first_exception_some_already_complete",
    "ProcessPoolExecutorTest.test_ressources_gced_in_workers",
    "ProcessPoolShutdownTest.test_hang_gh94440",
)
RACES_AT_ONCE = 3

client = functools.cache(berth.Client)


# Berth starts its own processes, so it has no `mp_context`.
def fresh(max_workers=None, mp_context=None, **more):
    return berth.Executor(client(), max_workers=max_workers, **more)


def reuse(max_workers=None, mp_context=None, **more):
    return fresh(max_workers, reuse=True, **more)


def modules():
    """One in older Pythons, and a package in newer ones."""
    top = importlib.import_module(PACKAGE)
    parts = [part.name for part in pkgutil.iter_modules(getattr(top, "__path__", []))]
    return [top, *(importlib.import_module(f"{PACKAGE}.{part}") for part in parts if part != "__main__")]


def run_script_with_ours(run, flag, code, **more):
    """Some tests start a script that imports the executor by its name, with no `PYTHONPATH`."""
    ours = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import"
    assert code.count("from concurrent.futures import") == 1
    return run(flag, code.replace("from concurrent.futures import", ours), **more)


def cases(executor_type):
    """Each test by its name."""
    defined = {}
    for module in modules():
        defined.update(vars(module))
        if hasattr(module, "assert_python_ok"):
            module.assert_python_ok = functools.partial(run_script_with_ours, module.assert_python_ok)
    ours = {
        "executor_type": staticmethod(executor_type),
        "get_context": staticmethod(functools.partial(multiprocessing.get_context, "spawn")),
    }
    found = {}
    for mixin in MIXINS:
        kind = type(mixin, (defined[mixin], defined["ExecutorMixin"], unittest.TestCase), ours)
        for test in unittest.defaultTestLoader.getTestCaseNames(kind):
            found[f"{mixin}.{test}"] = kind(test)
    return found


def run_one(case, log):
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
    # A test that makes CPython's own pool would pass without Berth.
    concurrent.futures.ProcessPoolExecutor = None
    result = unittest.TextTestRunner(verbosity=2).run(case)
    if result.wasSuccessful() and not result.skipped:
        log.with_name(f"{log.name}.passed").touch()


def run_all(named_cases, folder, at_once):
    """Each in a process of its own, since they set alarms and replace `sys.stderr`."""
    running = {}

    def wait_for_fewer_than(count):
        while len(running) >= count:
            for sentinel in multiprocessing.connection.wait(list(running)):
                running.pop(sentinel).join()

    for name, case in named_cases:
        wait_for_fewer_than(at_once)
        process = multiprocessing.get_context("fork").Process(target=run_one, args=(case, folder / name))
        process.start()
        running[process.sentinel] = process
    wait_for_fewer_than(1)


def main():
    """Takes `fresh` or `reuse`, a folder, and the names to leave out.

    Leaves the output of each test in the folder as `NAME`, and `NAME.passed` or `NAME.left-out` beside it.
    """
    mode, folder, left_out = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
    found = cases({"fresh": fresh, "reuse": reuse}[mode])
    for name in list(found):
        (folder / name).touch()
        if name in left_out:
            (folder / f"{name}.left-out").touch()
            del found[name]
    races = [(name, found.pop(name)) for name in RACES if name in found]
    run_all(found.items(), folder, AT_ONCE)
    run_all(races, folder, RACES_AT_ONCE)
