"""CPython's own tests of a process pool, run from where they are installed. `pytest -s` shows the counts.

Many builds of Python lack them, so another Python may be used. `PYTHON_WITH_TESTS` names one.
"""

import collections
import functools
import os
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

import berth
import cpython_suite

INTERNALS = "tests CPython's internals"
BREAKS = "expects one crash to break the pool"
LEFT_OUT = {
    # These read `_processes`.
    "ProcessPoolExecutorTest.test_idle_process_reuse_multiple": INTERNALS,
    "ProcessPoolExecutorTest.test_idle_process_reuse_one": INTERNALS,
    "ProcessPoolExecutorTest.test_max_tasks_per_child": INTERNALS,
    "ProcessPoolExecutorTest.test_saturation": INTERNALS,
    "ProcessPoolShutdownTest.test_processes_terminate": INTERNALS,
    # These make CPython's own pool, whatever the executor under test is.
    "ProcessPoolExecutorTest.test_max_workers_too_large": INTERNALS,
    "ProcessPoolShutdownTest.test_context_manager_shutdown": INTERNALS,
    "ProcessPoolShutdownTest.test_del_shutdown": INTERNALS,
    "ProcessPoolShutdownTest.test_shutdown_no_wait": INTERNALS,
    # It reads `_mp_context`.
    "ProcessPoolExecutorTest.test_max_tasks_per_child_defaults_to_spawn_context": INTERNALS,
    # It joins `_executor_manager_thread`.
    "ExecutorDeadlockTest.test_shutdown_deadlock_pickle": INTERNALS,
    # It counts on the order in which the pool starts its two threads.
    "ProcessPoolExecutorTest.test_python_finalization_error": INTERNALS,
    # It polls `_broken`.
    "FailingInitializerMixin.test_initializer": INTERNALS,
    # It wants the cause to be exactly of the private class `_RemoteTraceback`.
    "ProcessPoolExecutorTest.test_traceback": INTERNALS,
    "ProcessPoolExecutorTest.test_killed_child": BREAKS,
    # An error in unpickling crashes CPython's worker or its thread. Berth gives that error to the one future.
    "ExecutorDeadlockTest.test_error_at_task_unpickle": BREAKS,
    "ExecutorDeadlockTest.test_error_during_result_unpickle_in_result_handler": BREAKS,
    "ExecutorDeadlockTest.test_exit_at_task_unpickle": BREAKS,
}
# So that a change in how CPython arranges its tests cannot leave few or none. Python 3.9 has the fewest.
FEWEST_TESTS = 50
# Room for all workers of the tests that run at once.
TOPOLOGY = f"core:{5 * cpython_suite.AT_ONCE} pu:1"

# Before a test changes the home folder.
PYENV = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
HAS_TESTS = f"import sys, {cpython_suite.PACKAGE}; assert sys.version_info >= (3, 9)"


@functools.cache
def python_with_tests():
    if named := os.environ.get("PYTHON_WITH_TESTS"):
        return named
    others = [Path("/usr/bin/python3"), *sorted(PYENV.glob("versions/3.*/bin/python3"))]
    for python in (sys.executable, *filter(Path.exists, others)):
        if subprocess.run([python, "-c", HAS_TESTS], capture_output=True).returncode == 0:
            return python
    pytest.skip(f"no Python here has {cpython_suite.PACKAGE}; Debian has it in libpython3.*-testsuite")


@pytest.mark.parametrize("mode", ["fresh", "reuse"])
def test_cpythons_own_tests_pass(home, monkeypatch, mode):
    python, logs, modules = python_with_tests(), home / "logs", home / "modules"
    logs.mkdir()
    # Only this one of our packages: the others may be built for our Python.
    modules.mkdir()
    (modules / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}:{modules}", prepend=":")
    with berth.local(topology=TOPOLOGY) as client:
        monkeypatch.setenv("BERTH_DIR", str(client.dir))
        code = "import cpython_suite; cpython_suite.main()"
        subprocess.run([python, "-c", code, mode, logs, *LEFT_OUT], check=True)

    def outcome(name):
        if (logs / f"{name}.left-out").exists():
            return LEFT_OUT[name]
        return "passed" if (logs / f"{name}.passed").exists() else "failed"

    outcomes = {log.name: outcome(log.name) for log in logs.iterdir() if log.suffix.startswith(".test")}
    print(f"\n{python}, {mode}: {dict(collections.Counter(outcomes.values()))}")
    if failed := sorted(name for name in outcomes if outcomes[name] == "failed"):
        pytest.fail("\n".join(f"{name}\n{(logs / name).read_text()}" for name in failed), pytrace=False)
    assert len(outcomes) >= FEWEST_TESTS
