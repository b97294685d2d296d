import asyncio
import concurrent.futures
import functools
import gc
import json
import operator
import os
import signal
import threading
import traceback
from concurrent.futures import BrokenExecutor, CancelledError
from pathlib import Path

import pytest

import berth
from support import FOUR, ONE, at_gate, cli, gate, pids, processes_of, script, until


def call_folders(pool):
    return os.listdir(pool.client.dir / "calls")


def test_a_map_of_many_calls_gives_their_values_in_order(home):
    with berth.Executor() as pool:
        bridges = pids(home, "__bridge")
        assert list(pool.map(operator.mul, range(150), range(150))) == [n * n for n in range(150)]
        assert pids(home, "__bridge") == bridges
        assert len(pool.client.jobs()) == 150
    assert processes_of(home) == {}
    assert os.listdir(home / ".berth") == []


def test_a_map_in_chunks(pool):
    assert list(pool.map(lambda a, b: a - b, range(25), range(0, 99, 2), chunksize=10)) == [
        -n for n in range(25)
    ]
    assert len(pool.client.jobs()) == 3
    assert list(pool.map(abs, [], chunksize=10)) == []


def test_a_map_that_times_out_cancels_the_rest(pool):
    with pytest.raises(concurrent.futures.TimeoutError):
        list(pool.options(cores="all").map(gate, range(5), timeout=0.1))
    assert [job.wait().state for job in pool.client.jobs("2-5")] == ["cancelled"] * 4


def test_closures_classes_and_any_keyword_travel(pool):
    class Point:
        def __init__(self, x):
            self.x = x

    offset = 2
    moved = pool.submit(
        lambda point, cores, fn: Point(point.x + offset + cores + fn), Point(1), cores=3, fn=4
    )
    assert isinstance(moved.result(), Point) and moved.result().x == 10
    assert pool.submit(functools.partial(pow, 2), 3).job.name == "pow"


def test_large_arguments_and_values(pool):
    data = os.urandom(1 << 20) * 100
    assert pool.submit(bytes.swapcase, data).result() == data.swapcase()
    until(lambda: call_folders(pool) == [])


def test_each_call_has_its_own_options(pool):
    def place():
        return len(os.environ["BERTH_CPUS"].split(",")), os.environ.get("A"), os.environ.get("B")

    wide = pool.options(cores=3, env={"A": "a"})
    assert wide.options(env={"B": "b"}).submit(place).result() == (3, "a", "b")
    assert wide.submit(place).result() == (3, "a", None)
    assert pool.submit(place).result() == (1, None, None)
    for bad, words in (
        ({"array": "1-2"}, "takes no `array`"),
        ({"cores": 5}, "5 cores"),
        ({"gpu": 1}, "did you mean `gpus`"),
    ):
        with pytest.raises(berth.UsageError, match=words):
            pool.options(**bad).submit(place)
    until(lambda: call_folders(pool) == [])


def test_a_call_gets_its_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    with berth.local(topology=FOUR) as client, berth.Executor(client) as pool:
        masks = [pool.options(gpus=count).submit(os.getenv, "CUDA_VISIBLE_DEVICES") for count in (2, 0)]
    assert [mask.result() for mask in masks] == ["4,7", ""]


def test_with_ranks_the_value_is_a_list(pool):
    ranks = pool.options(ranks=3, launcher="none")
    each = ranks.submit(lambda: int(os.environ["BERTH_RANK"]) + 10)
    assert pool.submit(sum, each).result() == 33
    assert each.result() == [10, 11, 12]
    assert list(ranks.map(abs, [-1, -2, -3], chunksize=2)) == [[1] * 3, [2] * 3, [3] * 3]
    with pytest.raises(ZeroDivisionError):
        ranks.submit(lambda: 1 / 0 if os.environ["BERTH_RANK"] == "1" else gate()).result()


def test_what_a_call_prints_is_printed_here(pool, capsys):
    pool.submit(lambda: (print("é"), os.write(2, b"oops\n"))).result()
    assert capsys.readouterr() == ("é\n", "oops\n")


def test_an_exception_comes_back_with_its_traceback(pool):
    def look_up(key):
        return {}[key]

    error = pool.submit(look_up, "missing").exception()
    assert isinstance(error, KeyError) and error.args == ("missing",)
    text = "".join(traceback.format_exception(type(error), error, None))
    assert "in look_up\n    return {}[key]" in text and "_callee" not in text
    assert isinstance(pool.submit(exit, 3).exception(), SystemExit)


def test_what_cannot_be_pickled_fails_only_its_own_future(pool):
    def throw(make):
        raise make()

    assert isinstance(pool.submit(id, threading.Lock()).exception(), TypeError)
    assert isinstance(pool.submit(lambda: threading.Lock()).exception(), TypeError)
    with pytest.raises(RuntimeError, match="cannot be pickled: ValueError"):
        pool.submit(throw, lambda: ValueError(threading.Lock())).result()
    assert pool.submit(abs, -1).result() == 1
    until(lambda: call_folders(pool) == [])


def test_an_exception_is_retried_on_request(pool):
    flaky = pool.options(retries=2).submit(lambda: 6 // (int(os.environ["BERTH_ATTEMPT"]) // 3))
    assert flaky.result() == 6


def test_futures_among_the_arguments_are_waited_for_by_the_server(pool):
    first = at_gate(pool.submit(gate, 5))
    second = pool.submit(operator.add, first, first)
    third = pool.submit(lambda tree, more: tree["deep"][0] + more, {"deep": [second]}, more=first)
    assert f"waits for job {first.job.id}" in second.job.why()
    Path("go").touch()
    assert third.result() == 15
    until(lambda: call_folders(pool) == [])
    assert pool.submit(operator.neg, third).result() == -15


def test_a_chain_is_right_whenever_its_links_finish(pool):
    total = pool.submit(int)
    for number in range(15):
        total = pool.submit(operator.add, total, pool.submit(int, number))
    assert total.result() == sum(range(15))
    until(lambda: call_folders(pool) == [])


def test_a_failure_or_a_cancel_passes_down_to_dependents(pool):
    held = at_gate(pool.submit(gate, 0))
    failing, unwanted = pool.submit(operator.truediv, 1, held), pool.submit(abs, held)
    after_failing = pool.submit(abs, pool.submit(abs, failing))
    after_unwanted = pool.submit(abs, unwanted)
    assert unwanted.cancel()
    assert concurrent.futures.wait([after_unwanted]).done.pop().cancelled()
    Path("go").touch()
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert after_failing.exception() is failing.exception() is pool.submit(abs, failing).exception()
    assert pool.submit(abs, unwanted).cancelled()
    until(lambda: call_folders(pool) == [])


def test_a_future_from_elsewhere_must_be_done(pool):
    foreign = concurrent.futures.Future()
    with pytest.raises(berth.UsageError, match="unfinished future"):
        pool.submit(abs, foreign)
    foreign.set_result(-2)
    assert pool.submit(abs, foreign).result() == 2


def test_only_a_call_that_has_not_started_can_be_cancelled(pool):
    alone = pool.options(cores="all")
    running, waiting = at_gate(alone.submit(gate, 1)), alone.submit(Path("ran").touch)
    called = []
    waiting.add_done_callback(called.append)
    assert not running.cancel() and running.running()
    assert waiting.cancel() and waiting.cancel() and called == [waiting]
    assert list(concurrent.futures.as_completed([waiting])) == [waiting]
    with pytest.raises(CancelledError):
        waiting.result()
    Path("go").touch()
    assert running.result() == 1 and not running.cancel()
    waiting.job.wait()
    assert not Path("ran").exists()


def test_a_cancel_that_races_with_the_start_tells_the_truth(pool):
    futures = [pool.submit(os.mkdir, f"ran.{number}") for number in range(40)]
    cancelled = [future.cancel() for future in futures]
    pool.shutdown()
    assert [not Path(f"ran.{number}").exists() for number in range(40)] == cancelled


def test_cancelling_its_job_ends_a_running_call(pool):
    future = pool.submit(gate)
    until(future.running)
    future.job.cancel()
    with pytest.raises(CancelledError):
        future.result()


def test_a_killed_call_fails_alone(pool):
    other = at_gate(pool.submit(gate, 1))
    with pytest.raises(BrokenExecutor, match="KILL"):
        pool.submit(signal.raise_signal, signal.SIGKILL).result()
    with pytest.raises(berth.CallError, match="without a value"):
        pool.submit(os._exit, 0).result()
    with pytest.raises(berth.CallError, match="timed out after 200ms"):
        pool.options(time_limit="200ms").submit(gate).result()
    Path("go").touch()
    assert other.result() == 1


def test_the_call_of_a_killed_worker_runs_on_another(server):
    first = json.loads(cli("worker", "start", "--detach", "--json", "--topology", ONE))
    with berth.Executor(server) as pool:
        future = at_gate(pool.submit(lambda: gate(os.environ["BERTH_ATTEMPT"])))
        os.kill(*pids(Path.home(), "__worker"), signal.SIGKILL)
        until(lambda: first["pid"] not in processes_of(Path.home()))
        Path("go").touch()
        cli("worker", "start", "--detach", "--topology", ONE)
    assert future.result() == "2"


def test_with_its_only_worker_killed_the_executor_is_broken(home):
    with berth.Executor(cores="all") as pool:
        futures = [at_gate(pool.submit(gate)), pool.submit(gate)]
        os.kill(*pids(home, "__worker"), signal.SIGKILL)
        for future in futures:
            with pytest.raises(BrokenExecutor, match="the local instance has stopped"):
                future.result()
        with pytest.raises(BrokenExecutor):
            pool.submit(int)
    assert os.listdir(home / ".berth") == []


def test_shutdown(pool):
    alone = pool.options(cores="all")
    running, waiting = at_gate(alone.submit(gate, 1)), alone.submit(int)
    pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        alone.submit(int)
    assert waiting.cancelled() and not running.done()
    Path("go").touch()
    pool.shutdown()
    assert running.result(0) == 1
    assert call_folders(pool) == []


def test_a_callback_may_submit(pool):
    later = []
    pool.submit(gate, -3).add_done_callback(lambda done: later.append(pool.submit(abs, done)))
    Path("go").touch()
    assert until(lambda: later)[0].result() == 3


def test_asyncio_can_use_it(pool):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)

    assert asyncio.run(main()) == 32


def test_an_executor_that_is_dropped_finishes_its_calls_and_ends(home):
    future = berth.Executor().options(priority=1).submit(gate, 1)
    gc.collect()
    Path("go").touch()
    assert future.result() == 1
    until(lambda: not processes_of(home))


def test_a_script_needs_no_main_guard_finds_its_modules_and_waits_at_exit(home):
    Path("helper.py").write_text("def twice(x): return 2 * x")
    Path("elsewhere").mkdir()
    with script("""
        import helper
        def show(x):
            print(helper.twice(x))
        pool = berth.Executor(cwd="elsewhere")
        pool.submit(show, 21)
    """) as python:
        assert python.communicate() == ("42\n", "")
    assert os.listdir(home / ".berth") == []


@pytest.mark.parametrize(
    "code",
    [
        "with berth.Executor(client) as pool: futures = calls(pool); futures[0].result()",
        "with berth.Executor(client) as pool: calls(pool)",
        "pool = berth.Executor(client); calls(pool)[0].result()",
    ],
)
def test_ctrl_c_cancels_every_call(server, code):
    cli("worker", "start", "--detach", "--topology", ONE)
    with script(f"""
        def calls(pool):
            futures = [pool.submit(support.gate) for _ in range(3)]
            print(flush=True)
            return futures
        client = berth.Client()
        {code}
    """) as python:
        python.stdout.readline()
        until(Path("started.1").exists)
        os.killpg(python.pid, signal.SIGINT)
        assert python.communicate()[1].endswith("KeyboardInterrupt\n")
    assert [job.wait().state for job in server.jobs()] == ["cancelled"] * 3
    assert os.listdir(server.dir / "calls") == []
