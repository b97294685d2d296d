"""joblib, scikit-learn, Dask, asyncio, tqdm and notebooks, each as its users would write it."""

import asyncio
import io
import itertools
import multiprocessing
import os
import re
import sys
import threading
from concurrent.futures import BrokenExecutor, as_completed
from pathlib import Path

import dask
import joblib
import numpy
import pytest
from joblib import Parallel, delayed, parallel_config
from jupyter_client import KernelManager
from tqdm import tqdm

import berth
import berth.joblib
from support import FOUR, GATE, PATIENCE_S, ROOT, script, until
from test_examples import blocks, run


def helpers():
    """Functions from here travel by value, so calls need not import this file and all its libraries."""

    def arrive(name):
        Path(f"arrived.{name}").touch()

    def arrivals():
        return len(list(Path().glob("arrived.*")))

    def meet(name, count):
        """A barrier."""
        arrive(name)
        until(lambda: arrivals() >= count)
        return name

    def held(name):
        arrive(name)
        until(Path("go").exists)
        return name

    return arrivals, meet, held


arrivals, meet, held = helpers()


@pytest.fixture
def pool(client):
    pool = berth.Executor(client, reuse=True)
    yield pool
    # A test that has failed may have left calls at a gate.
    Path("go").touch()
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def backend(pool):
    with parallel_config(backend="berth", executor=pool):
        yield


def until_idle(pool):
    until(lambda: pool.counts["running"] == pool.counts["waiting"] == 0)


def test_one_line_spreads_scikit_learn_over_an_instance_that_is_kept_until_the_end(home):
    with script("""
        import sys
        assert "joblib" not in sys.modules
        import berth.joblib, joblib
        from sklearn.datasets import load_iris
        from sklearn.model_selection import cross_validate
        from sklearn.tree import DecisionTreeClassifier

        def instances():
            return [name for name in os.listdir(".berth") if name.startswith("local-")]

        def score(tree, X, y):
            return {"accuracy": tree.score(X, y), "is_task": "BERTH_TASK" in os.environ}

        def validate():
            tree = DecisionTreeClassifier(random_state=0)
            return cross_validate(tree, *load_iris(return_X_y=True), scoring=score)

        serial = validate()
        with joblib.parallel_config(backend="berth"):
            assert not os.path.exists(".berth")
            spread = validate()
        [first] = instances()
        assert list(spread["test_accuracy"]) == list(serial["test_accuracy"]) and all(spread["test_is_task"])
        assert joblib.Parallel(backend="berth")([joblib.delayed(instances)()]) == [[first]]
    """) as python:
        assert python.communicate() == ("", "") and python.returncode == 0
    assert os.listdir(home / ".berth") == []


def test_an_instance_that_has_died_is_replaced():
    with script("""
        import berth.joblib, joblib, pathlib, signal

        parallel = joblib.Parallel(backend="berth")
        print(parallel([joblib.delayed(abs)(-1)]))
        os.kill(*support.pids(pathlib.Path.home(), "__worker"), signal.SIGKILL)
        support.until(lambda: not support.pids(pathlib.Path.home(), "__instance"))
        print(parallel([joblib.delayed(abs)(-2)]))
    """) as python:
        output, errors = python.communicate()
        assert output == "[1]\n[2]\n", errors


@pytest.mark.usefixtures("backend")
def test_joblib_uses_every_slot_or_as_many_as_it_is_told(pool):
    assert [joblib.effective_n_jobs(n_jobs) for n_jobs in (None, -1, -2, 9)] == [4, 4, 3, 9]
    results = Parallel(n_jobs=2, return_as="generator")(delayed(held)(name) for name in range(4))
    until(lambda: arrivals() >= 2)
    # It would queue behind the other two, had they been submitted.
    assert pool.submit(arrivals).result(PATIENCE_S) == 2
    Path("go").touch()
    assert list(results) == [0, 1, 2, 3]
    assert Parallel()(delayed(meet)(name, 8) for name in "abcd") == list("abcd")
    assert Parallel(n_jobs=1)([delayed(os.getpid)()]) == [os.getpid()]


def test_joblib_takes_a_client_and_the_options_of_a_call(client, pool):
    cpus = [delayed(os.getenv)("BERTH_CPUS")]
    # Also with room for one call only, that does not run in this process.
    with parallel_config(backend="berth", client=client, cores=4):
        assert Parallel()(cpus) == ["0,1,2,3"]
        assert Parallel(cores=2)(cpus)[0].count(",") == 1
    for options in ({"client": client}, {"cores": "many"}, {"ranks": 2, "launcher": "none"}):
        with pytest.raises(berth.UsageError), parallel_config(backend="berth", executor=pool, **options):
            Parallel()(cpus)


@pytest.mark.usefixtures("backend")
def test_brief_functions_are_batched(pool):
    assert Parallel()(delayed(abs)(-number) for number in range(5000)) == list(range(5000))
    assert pool.counts["succeeded"] < 5000


@pytest.mark.usefixtures("backend")
def test_generators_yield_early_and_closing_one_leaves_the_other(pool):
    ordered = Parallel(return_as="generator")([delayed(abs)(-1), delayed(held)(2)])
    unordered = Parallel(return_as="generator_unordered")([delayed(held)(3), delayed(abs)(-4)])
    assert (next(ordered), next(unordered)) == (1, 4)
    until(lambda: arrivals() == 2)
    with pytest.warns(UserWarning, match="cancelled"):
        unordered.close()
    until(lambda: pool.counts["cancelled"] == 1)
    Path("go").touch()
    assert list(ordered) == [2]


@pytest.mark.usefixtures("backend")
def test_an_error_or_a_timeout_ends_the_other_batches_and_the_next_run_is_clean(pool):
    def fail():
        meet("failing", 4)
        raise KeyError("bad")

    # With this `pre_dispatch`, joblib is left with batches that it has made and not yet handed over.
    with Parallel(pre_dispatch=5, batch_size=1) as parallel:
        with pytest.raises(KeyError, match="bad"):
            parallel(
                itertools.chain([delayed(abs)(0), delayed(fail)()], map(delayed(held), itertools.count()))
            )
        until_idle(pool)
        assert pool.counts["cancelled"] >= 3
        with pytest.raises(berth.CallError):
            parallel([delayed(os._exit)(1)])
        with pytest.raises(TypeError, match="pickle"):
            parallel([delayed(id)(threading.Lock())])
        with pytest.raises(multiprocessing.TimeoutError):
            Parallel(timeout=0.1)([delayed(held)("late")])
        until_idle(pool)
        assert parallel(delayed(abs)(-number) for number in range(9)) == list(range(9))


@pytest.mark.usefixtures("backend")
def test_joblib_raises_when_the_instance_stops(client):
    results = Parallel(return_as="generator")(delayed(held)(name) for name in range(99))
    until(arrivals)
    client.close()
    with pytest.raises(BrokenExecutor):
        list(results)


def test_a_parallel_inside_a_call_stays_in_its_place(pool):
    def nested(**keywords):
        import berth.joblib  # noqa: F401

        with Parallel(n_jobs=-1, **keywords) as parallel:
            pids = parallel(delayed(os.getpid)() for _ in range(9))
            return set(pids) == {os.getpid()}, parallel._effective_n_jobs()

    with parallel_config(backend="berth", executor=pool, cores=3):
        assert Parallel()([delayed(nested)(), delayed(nested)(backend="berth")]) == [(True, 3)] * 2
    assert pool.options(cores=3).submit(nested, backend="berth").result() == (True, 3)


@pytest.mark.usefixtures("backend")
def test_a_large_array_is_shared_once_for_a_run(monkeypatch):
    def spoil(array, index):
        value, array[:] = array[index], -1
        return value

    puts, put = [], berth.Executor.put
    monkeypatch.setattr(berth.Executor, "put", lambda pool, array: puts.append(0) or put(pool, array))
    array = numpy.arange(200_000)
    with Parallel(batch_size=1) as parallel:
        for first in (0, 1):
            values = parallel(delayed(spoil)(array, index) for index in range(50))
            assert values == list(range(first, first + 50))
            array += 1
        assert len(puts) == 2
        # Each of these is freed, and a later one gets its `id`.
        assert parallel(delayed(spoil)(array + more, 0) for more in range(50)) == list(range(2, 52))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("size", [2, 200_000])
def test_writing_to_a_memmap_is_an_error_and_not_lost(size):
    mapped = numpy.memmap("mapped", dtype=int, mode="w+", shape=size)
    mapped[1] = 7
    assert Parallel()([delayed(lambda array: int(array[1]))(mapped)]) == [7]
    with pytest.raises(ValueError, match="read-only"):
        Parallel()([delayed(lambda array: array.fill(1))(mapped)])


@pytest.mark.parametrize("reuse", [False, True])
def test_dask_runs_as_many_calls_as_the_workers_hold(reuse):
    # Dask's own count is this machine's, and a barrier for more would never open.
    with berth.local(topology="core:6 pu:1") as client, berth.Executor(client, reuse=reuse) as pool:
        parts = [dask.delayed(meet)(number, 6) for number in range(6)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("dask.base.CPU_COUNT", 2)
            assert dask.compute(dask.delayed(sum)(parts), scheduler=pool) == (15,)
        with pytest.raises(ZeroDivisionError):
            dask.delayed(divmod)(1, 0).compute(scheduler=pool)


def test_asyncio(pool):
    async def main():
        loop, alone = asyncio.get_running_loop(), pool.options(cores="all")
        calls = [loop.run_in_executor(pool, meet, number, 4) for number in range(4)]
        assert await asyncio.gather(*calls) == [0, 1, 2, 3]
        with pytest.raises(ValueError, match="invalid literal"):
            await asyncio.wrap_future(pool.submit(int, "x"))

        running, waiting, ended = (alone.submit(held, name) for name in ("running", "waiting", "ended"))
        await asyncio.to_thread(until, Path("arrived.running").exists)
        for future in (waiting, running):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(future), 0.01)
        await asyncio.to_thread(until, waiting.cancelled)
        pool.cancel([ended])
        with pytest.raises(asyncio.CancelledError):
            await asyncio.wrap_future(ended)
        # As in any executor, a call that has begun goes on.
        Path("go").touch()
        assert await asyncio.wrap_future(running) == "running"

    asyncio.run(main())
    pool.shutdown()
    assert not Path("arrived.waiting").exists()


def test_tqdm_moves_while_calls_still_run(pool):
    def last_is_held(number):
        return held(number) if number == 8 else number

    for results in (
        lambda: pool.map(last_is_held, range(9)),
        lambda: (each.result() for each in as_completed([pool.submit(last_is_held, n) for n in range(9)])),
    ):
        Path("go").unlink(missing_ok=True)
        screen, values = io.StringIO(), []
        for value in tqdm(results(), total=9, file=screen, mininterval=0, miniters=1):
            values.append(value)
            if len(values) == 8:
                assert "7/9" in screen.getvalue()
                Path("go").touch()
        assert sorted(values) == list(range(9)) and "9/9" in screen.getvalue()


def test_the_still_picture_of_a_job(client):
    job = client.submit(shell="exit $(({task} / 4))", array="1-4", name="<i>&").wait()
    picture = job._repr_html_()
    assert "&lt;i&gt;&amp;: failed" in picture and "<i>" not in picture
    assert re.findall(r"width:([\d.]+)%", picture) == ["75.00", "25.00"]
    assert re.findall(r"nbsp;(\d \w+)", picture) == ["3 succeeded", "1 failed"]
    unfinished = client.submit(["true"], open=True)
    assert "no tasks" in unfinished._repr_html_()
    client.close()
    assert (job._repr_html_(), unfinished._repr_html_()) == (picture, None)


class Notebook:
    """Reads a real kernel's messages, as a front end would."""

    def __init__(self, kernel):
        self.kernel, self.displays = kernel, {}

    def run(self, code):
        self.kernel.execute(code)
        reply = self.kernel.get_shell_msg(timeout=PATIENCE_S)["content"]
        assert reply["status"] == "ok", reply

    def until_shown(self, *texts):
        """One for each display so far."""
        while len(self.displays) < len(texts) or not all(
            map(str.__contains__, self.displays.values(), texts)
        ):
            message = self.kernel.get_iopub_msg(timeout=PATIENCE_S)
            kind, content = message["msg_type"], message["content"]
            assert kind != "stream", content
            if kind in ("display_data", "update_display_data"):
                self.displays[content["transient"]["display_id"]] = content["data"]["text/html"]
        assert len(self.displays) == len(texts)


@pytest.fixture
def notebook(home):
    manager = KernelManager(transport="ipc", ip="kernel", connection_file=str(home / "kernel.json"))
    manager.start_kernel()
    kernel = manager.client()
    try:
        kernel.start_channels()
        kernel.wait_for_ready(PATIENCE_S)
        yield Notebook(kernel)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_job_in_a_notebook_keeps_its_picture_up_to_date(notebook):
    notebook.run(f"import berth, threading; client = berth.local(topology={FOUR!r})")
    notebook.run(f"client.submit(shell={GATE!r}, array='1-6')")
    notebook.until_shown("4 running")
    Path("go").touch()
    notebook.until_shown("6 succeeded")
    notebook.run("client.submit(['true'], open=True)")
    notebook.run("with client: job = client.submit(['false']); display(job); job.wait()")
    notebook.until_shown("6 succeeded", "no longer followed", "1 failed")
    notebook.run("for each in threading.enumerate(): each.name == 'berth-progress' and each.join()")


def test_following_a_job_does_not_keep_python_from_exiting():
    with script("""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("import berth; client = berth.local(); client.submit(['true'], open=True)")
    """) as python:
        output, errors = python.communicate()
        assert "open" in output and (errors, python.returncode) == ("", 0)


def test_the_code_in_the_manual():
    # In one process, since the libraries are slow to import.
    code = "".join(blocks((ROOT / "docs/python-libraries.md").read_text(), "python"))
    assert run(sys.executable, "-c", f"import berth\n{code}")
