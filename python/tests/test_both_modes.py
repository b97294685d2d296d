"""What holds for calls in fresh processes and in kept ones alike."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import pytest

import berth
from support import ONE, cli, gate, script, until


@pytest.fixture(params=[False, True], ids=["fresh", "kept"])
def reuse(request):
    return request.param


@pytest.fixture
def executor(client, reuse):
    return partial(berth.Executor, client, reuse=reuse)


def stored_megabytes(pool):
    # Files may be removed while they are counted.
    while True:
        with contextlib.suppress(FileNotFoundError):
            return sum(file.stat().st_size for file in Path(pool.client.dir, "calls").rglob("*")) >> 20


def run(code):
    with script(code) as python:
        output, errors = python.communicate()
    assert errors == ""
    return output


@pytest.mark.parametrize("make", [bytes, lambda size: [0.5] * (size // 9)])
def test_a_large_thing_is_written_once_for_all_calls(executor, make):
    with executor(cores="all") as pool:
        finished = pool.submit(make, 4 << 20)
        value = finished.result()
        until(lambda: stored_megabytes(pool) == 0)
        pool.submit(gate)
        shared = pool.put(value)
        lengths = [
            pool.submit(lambda x, n: len(x) + n, each, n) for each in (finished, shared) for n in range(4)
        ]
        assert stored_megabytes(pool) == 4
        Path("go").touch()
        assert [length.result() for length in lengths] == [len(value) + n for n in range(4)] * 2
    assert os.listdir(pool.client.dir / "calls") == []
    with executor() as other, pytest.raises(berth.UsageError, match="shut down"):
        other.submit(len, shared)


def test_an_argument_that_has_changed_in_its_middle_is_written_again(executor):
    data = bytearray(2 << 20)
    with executor(cores="all") as pool:
        pool.submit(gate)
        futures = []
        for data[1 << 20] in 1, 1, 2:
            futures.append(pool.submit(max, data))
        assert stored_megabytes(pool) == 4
        Path("go").touch()
        assert [future.result() for future in futures] == [1, 1, 2]


def test_a_finished_future_is_passed_on_as_it_is_now(executor):
    with executor() as pool, executor(cores="all") as other:
        finished = pool.submit(bytearray, 2 << 20)
        finished.result()
        assert pool.submit(max, finished).result() == 0
        finished.result()[1 << 20] = 7
        other.submit(gate)
        later = other.submit(max, finished)
        pool.shutdown()
        Path("go").touch()
        assert later.result() == 7


def test_calls_see_what_the_initializer_has_made_of_the_scripts_globals(reuse):
    output = run(f"""
        import functools
        MODEL, STATE, SCALE, MISSING = None, {{}}, 1, object()
        def load(name):
            global MODEL, math
            import math
            MODEL, STATE["name"] = 10, name
        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        def predict(x, default=MISSING):
            return math.floor(MODEL * x * SCALE), STATE["name"], default is MISSING, fib(50)
        class Point:
            def scaled(self):
                return MODEL, SCALE
        with berth.Executor(reuse={reuse}, initializer=load, initargs=["m"]) as pool:
            point = pool.submit(Point).result()
            for SCALE in 2, 3:
                print(*pool.submit(predict, 1).result(), *pool.submit(point.scaled).result(), *point.scaled())
    """)
    assert output == "20 m True 12586269025 10 2 None 2\n30 m True 12586269025 10 3 None 3\n"


def test_an_initializer_that_raises_breaks_the_executor(executor, caplog):
    with executor(initializer=int, initargs=["x"]) as pool:
        with pytest.raises(BrokenProcessPool, match="the initializer has raised ValueError"):
            pool.submit(int).result()
        with pytest.raises(BrokenProcessPool):
            pool.submit(int)
    assert "Exception in initializer" in caplog.text


def test_max_workers_holds_across_options(executor):
    def span(_):
        began = time.monotonic()
        time.sleep(0.05)
        return began, time.monotonic()

    with executor(max_workers=2) as pool:
        views = [pool] * 6 + [pool.options(priority=1), pool] * 3
        spans = [future.result() for future in [view.submit(span, n) for n, view in enumerate(views)]]
        assert max(sum(began <= start < ended for began, ended in spans) for start, _ in spans) <= 2
        both = [pool.submit(gate), pool.options(priority=1).submit(gate)]
        until(lambda: all(future.running() for future in both))
        third = pool.submit(Path("ran").touch)
        assert third.cancel()
        Path("go").touch()
    assert not Path("ran").exists()


def test_bad_options_are_refused_at_once_and_in_pythons_words(executor):
    for options, words in (
        ({"time_limt": "1h"}, "there is no option `time_limt`; did you mean `time_limit`?"),
        ({"time_limit": "soon"}, "invalid value 'soon' for `time_limit`"),
        ({"max_workers": 0}, "max_workers must be greater than 0"),
    ):
        with pytest.raises(berth.UsageError) as raised:
            executor(**options)
        assert words in str(raised.value) and "--" not in str(raised.value)
    with executor() as pool, pytest.raises(berth.UsageError, match="`cores`"):
        pool.options(cores="many")


def test_a_managers_proxy_works(reuse):
    output = run(f"""
        import multiprocessing
        with multiprocessing.get_context("fork").Manager() as manager, berth.Executor(reuse={reuse}) as pool:
            found = manager.list()
            pool.submit(found.append, 5).result()
            print(list(found))
    """)
    assert output == "[5]\n"


def test_records_reach_our_loggers(executor, caplog, capsys):
    def chatter():
        print("half a line ", end="", file=sys.stderr)
        logging.getLogger("model").info("step %d", 3, extra={"loss": 0.5})
        logging.getLogger("model").debug("hidden")
        logging.exception("failed", exc_info=KeyError("k"))
        os._exit(1)

    caplog.set_level(logging.INFO)
    with executor() as pool:
        assert isinstance(pool.submit(chatter).exception(), BrokenProcessPool)
    step, failed = caplog.records
    assert (step.name, step.getMessage(), step.loss, step.funcName) == ("model", "step 3", 0.5, "chatter")
    assert failed.levelname == "ERROR" and "KeyError: 'k'" in caplog.text
    assert capsys.readouterr() == ("", "half a line ")


def test_a_call_may_still_log_to_a_file(executor):
    with executor() as pool:
        pool.submit(lambda: (logging.basicConfig(filename="own.log"), logging.warning("here"))).result()
        pool.options(stderr="errors").submit(logging.warning, "here").result()
    assert Path("own.log").read_text() == Path("errors").read_text() == "WARNING:root:here\n"


def test_prints_arrive_whole_or_live(executor, capsys):
    def talk(word):
        subprocess.run(["echo", word])
        print(gate(word))

    with executor() as quiet, executor(live_output=True) as live:
        held = quiet.submit(talk, "held")
        until(lambda: held.job and held.job.output())
        live.submit(lambda: (print("live"), gate()))
        assert until(lambda: capsys.readouterr().out) == "live\n"
        Path("go").touch()
    assert capsys.readouterr().out == "held\nheld\n"


@pytest.mark.parametrize(
    "code",
    [
        "list(pool.map(wait, range(3)))",
        "[pool.submit(wait, n) for n in range(3)][0].result()",
    ],
)
def test_an_exit_after_ctrl_c_ends_the_running_calls(server, reuse, code):
    cli("worker", "start", "--detach", "--topology", ONE)
    with script(f"""
        import sys, time
        def wait(_):
            print("waiting")
            support.gate()
        pool = berth.Executor(berth.Client(), reuse={reuse}, live_output=True)
        try:
            {code}
        except KeyboardInterrupt:
            sys.exit(130)
    """) as python:
        python.stdout.readline()
        until(lambda: sum(sum(job.counts.values()) for job in server.jobs()) == 3)
        # Once it has nothing more to submit, it sleeps on a lock.
        until(lambda: "futex" in Path(f"/proc/{python.pid}/wchan").read_text())
        os.killpg(python.pid, signal.SIGINT)
        assert python.communicate()[1] == "" and python.returncode == 130
    assert {job.wait().state for job in server.jobs()} == {"cancelled"}


def test_an_exit_that_waits_for_the_calls_of_a_map_says_so(reuse):
    with script(f"""
        import glob
        pool = berth.Executor(berth.local(topology=support.FOUR), reuse={reuse})
        def work(n):
            return support.gate() if n else support.until(lambda: glob.glob("started.*"))
        for _ in pool.map(work, range(2)):
            raise SystemExit(130)
    """) as python:
        assert python.stderr.readline() == "waiting for 1 unfinished call; Ctrl-C cancels\n"
        os.killpg(python.pid, signal.SIGINT)
        python.communicate()
