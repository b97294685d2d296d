"""Calls in interpreters that are kept."""

import concurrent.futures
import gc
import itertools
import json
import mmap
import operator
import os
import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path

import pytest

import berth
from support import FOUR, ONE, cli, gate, pids, processes_of, script, until

has_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")


@pytest.fixture
def pool(client):
    pool = berth.Executor(client, reuse=True)
    yield pool
    for job in client.jobs():
        job.cancel()
    pool.shutdown()


def running(future):
    until(future.running)
    return future


def files(pool):
    return sorted(Path(pool.client.dir, "calls").iterdir())


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def is_dead(pid):
    return not is_alive(pid)


def test_small_calls_are_tasks_of_one_job_and_have_no_files(home):
    with berth.Executor(reuse=True) as pool:
        assert pool.submit(int).result() == 0
        before = files(pool)
        assert list(pool.map(operator.mul, range(3000), range(3000))) == [n * n for n in range(3000)]
        assert files(pool) == before
        future = pool.submit(os.getenv, "BERTH_TASK")
        assert future.result() == "3002" and future.task.state == "succeeded"
        [job] = pool.client.jobs()
        assert job.open and job.counts["succeeded"] == 3002 and future.task.params == {}
        assert len(set(pool.map(lambda _: os.getpid(), range(100)))) <= len(os.sched_getaffinity(0))
        assert pool.counts["succeeded"] >= 3101
        assert b"answers" not in cli("events", "--dir", pool.client.dir).lower().encode()
    assert processes_of(home) == {}
    assert os.listdir(home / ".berth") == []


def test_a_function_is_sent_once_and_again_when_it_has_changed(pool):
    with script("""
        TEXT, SCALE, TABLE = "x" * 20_000, 2, [0]
        def scaled(x):
            return x * SCALE + len(TEXT)
        def first():
            return TABLE[0]
        with berth.Executor(reuse=True) as pool:
            assert [each.result() for each in [pool.submit(scaled, n) for n in range(500)]][-1] == 20_998
            print(sum(file.stat().st_size for file in pool.client.dir.glob("berth.db*")))
            for SCALE in 1, True, 1.0, 3:
                assert repr(pool.submit(lambda: SCALE).result()) == repr(SCALE)
                assert pool.submit(scaled, 1).result() == SCALE + 20_000
            for TABLE[0] in range(3):
                assert pool.submit(first).result() == TABLE[0]
    """) as python:
        size, errors = python.communicate()
    assert errors == "" and int(size) < 500 * 20_000 / 2


def place():
    masks = {tuple(sorted(os.sched_getaffinity(int(thread)))) for thread in os.listdir("/proc/self/task")}
    children = [
        int(pid) for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()
    ]
    masks |= {tuple(sorted(os.sched_getaffinity(child))) for child in children}
    given = tuple(map(int, os.environ["BERTH_CPUS"].split(",")))
    return os.getpid(), masks == {given}, given, os.environ["OMP_NUM_THREADS"]


def start_helpers():
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    start_helpers.child = subprocess.Popen(["sleep", "1000"])


@has_two_cores
def test_a_call_sees_exactly_its_place_whatever_its_interpreter_has_served():
    with berth.local() as client, berth.Executor(client, reuse=True, initializer=start_helpers) as pool:
        pid, is_exact, first, threads = pool.submit(place).result()
        assert is_exact and threads == "1"
        # Another task takes its core, so it has to move.
        blocker = client.submit(shell="until [ -e go ]; do sleep 0.02; done")
        assert tuple(until(lambda: blocker.task(1).cpus)) == first
        moved = pool.submit(place)
        same_pid, is_exact, second, _ = moved.result()
        assert same_pid == pid and is_exact and second != first and tuple(moved.task.cpus) == second
        pool.submit(os.sched_setaffinity, 0, first).result()
        assert pool.submit(place).result() == (pid, True, second, "1")
        Path("go").touch()
        other, is_exact, _, threads = pool.options(cores=2).submit(place).result()
        assert other != pid and is_exact and threads == "2"


def test_an_interpreter_serves_only_calls_with_its_surroundings(pool, monkeypatch):
    def look():
        return os.getpid(), os.getenv("A"), os.getcwd()

    pid, _, folder = pool.submit(look).result()
    assert pool.options(priority=3, time_limit="1h").submit(look).result()[0] == pid
    other, value, _ = pool.options(env={"A": "a"}).submit(look).result()
    assert other != pid and value == "a"
    assert pool.submit(look).result() == (pid, None, folder)
    assert pool.submit(os.getenv, "BERTH_DEADLINE").result() is None
    assert [pool.options(env={"A": "{task}"}).submit(look).result()[1] for _ in range(2)] == ["1", "2"]
    pool.submit(lambda: (os.chdir("/"), os.environ.update(OMP_NUM_THREADS="9"))).result()
    assert pool.submit(lambda: (*look(), os.getenv("OMP_NUM_THREADS"))).result() == (pid, None, folder, "1")
    monkeypatch.setenv("A", "b")
    assert pool.submit(look).result()[1] == "b"
    os.mkdir("below")
    monkeypatch.chdir("below")
    assert pool.submit(look).result()[2] == f"{folder}/below"


def test_an_idle_interpreter_gives_up_its_gpu_before_another_task_starts(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4")
    with berth.local(topology=FOUR) as client, berth.Executor(client, reuse=True) as pool:
        without, holder = (pool.options(gpus=count).submit(os.getpid).result() for count in (0, 1))
        assert pool.options(gpus=1).submit(os.getpid).result() == holder != without
        client.submit(shell=f"test ! -e /proc/{holder}", gpus=1).wait(check=True)
        assert is_alive(without)
        halves = [pool.options(gpus=0.5, env={"MODEL": name}) for name in "abc"]
        a, b = (half.submit(os.getpid).result() for half in halves[:2])
        assert [half.submit(os.getpid).result() for half in halves[:2]] == [a, b]
        assert halves[2].submit(lambda: (is_alive(a), is_alive(b))).result() == (False, True)


def hoard(megabytes):
    hoard.held = b"x" * (megabytes << 20)
    return os.getpid()


def test_an_idle_interpreter_gives_up_its_memory():
    with berth.local(use_mem="400M") as client, berth.Executor(client, reuse=True) as pool:
        pid = pool.submit(hoard, 200).result()
        client.submit(shell=f"test -e /proc/{pid}", mem="50M").wait(check=True)
        client.submit(shell=f"test ! -e /proc/{pid}", mem="300M").wait(check=True)
        # Also to a task that has asked for none.
        pid = pool.submit(hoard, 200).result()
        greedy = pool.options(env={"A": "a"}).submit(lambda: (hoard(250), until(lambda: not is_alive(pid))))
        greedy.result()


def test_each_call_has_its_own_figures(pool):
    def spin():
        began, _ = time.process_time(), b"x" * (100 << 20)
        while time.process_time() < began + 0.3:
            pass

    heavy = pool.submit(spin)
    heavy.result()
    light = pool.submit(time.sleep, 0.01)
    light.result()
    assert heavy.task.cpu_s >= 0.3 and heavy.task.max_rss_bytes > 100 << 20
    assert light.task.cpu_s < 0.1 and light.task.max_rss_bytes < 100 << 20 and light.task.wall_s >= 0.01


def survive_term():
    signal.signal(signal.SIGTERM, lambda *_: Path("go on").touch())
    until(Path("go on").exists)
    return "a value"


def test_a_crash_a_limit_or_a_cancel_costs_that_call_and_its_interpreter(pool):
    other = running(pool.submit(lambda: gate(os.getpid())))
    limited = pool.options(time_limit="2s", mem_limit="200M", grace="1h")
    for function, words in (
        (partial(signal.raise_signal, signal.SIGKILL), "KILL"),
        (partial(os._exit, 0), "without a value"),
        (lambda: (hoard(400), gate()), "memory"),
        (survive_term, "timed out after 2s"),
    ):
        pid = pool.submit(os.getpid).result()
        with pytest.raises(concurrent.futures.process.BrokenProcessPool, match=words):
            limited.submit(function).result()
        assert not is_alive(pid)
    for end in (lambda future: pool.cancel([future]), lambda future: future.task.cancel()):
        pid, doomed = pool.submit(os.getpid).result(), running(pool.submit(gate))
        end(doomed)
        with pytest.raises(CancelledError):
            doomed.result()
        assert not is_alive(pid)
    Path("go").touch()
    assert is_alive(other.result())


def test_an_exception_costs_no_interpreter_and_is_retried_on_request(pool):
    pid = pool.submit(os.getpid).result()
    failing = pool.submit(operator.truediv, 1, 0)
    assert isinstance(failing.exception(), ZeroDivisionError) and failing.task.state == "failed"
    assert f"in task {failing.job.id}.2 on " in str(failing.exception().__cause__)
    assert isinstance(pool.submit(exit, 3).exception(), SystemExit)
    assert pool.options(retries=2).submit(lambda: 6 // (int(os.environ["BERTH_ATTEMPT"]) // 3)).result() == 6
    assert pool.submit(os.getpid).result() == pid


def test_an_earlier_attempts_exception_is_not_taken_for_the_last(pool):
    fails = pool.options(retries=1).submit(
        lambda: 1 / 0 if os.environ["BERTH_ATTEMPT"] == "1" else os._exit(1)
    )
    assert isinstance(fails.exception(), berth.CallError)


def test_an_interpreter_that_has_died_while_idle_costs_no_call(pool):
    pid = pool.submit(lambda: os.getpid() if os.fork() else signal.pause()).result()
    os.kill(pid, signal.SIGKILL)
    until(lambda: not is_alive(pid))
    assert pool.submit(os.getpid).result() != pid


def test_a_child_that_returns_from_the_call_does_not_answer(pool):
    def fork():
        if child := os.fork():
            os.waitpid(child, 0)
        return bool(child)

    assert pool.submit(fork).result() is True
    assert pool.submit(abs, -2).result() == 2


def test_interpreters_end_with_their_executor_and_run_their_exit_handlers(client):
    def prepare():
        import atexit

        start_helpers()
        atexit.register(Path("farewell").touch)

    with berth.Executor(client, reuse=True, initializer=prepare) as pool:
        family = pool.submit(lambda: (os.getpid(), start_helpers.child.pid)).result()
    assert client.job("last").state == "succeeded"
    until(lambda: not any(map(is_alive, family)))
    assert Path("farewell").exists() and files(pool) == []


def test_max_tasks_per_child(client):
    with berth.Executor(client, reuse=True, max_workers=1, max_tasks_per_child=3) as pool:
        served = list(pool.map(lambda _: os.getpid(), range(8)))
    assert [len(list(calls)) for _, calls in itertools.groupby(served)] == [3, 3, 2]


def test_a_cancel_tells_the_truth(pool):
    alone = pool.options(cores="all")
    first, second = running(alone.submit(gate, 1)), alone.submit(Path("ran").touch)
    assert second.cancel() and second.task.state == "cancelled" and not first.cancel()
    Path("go").touch()
    futures = [pool.submit(lambda n: (os.mkdir(f"ran.{n}"), time.sleep(0.01)), n) for n in range(200)]
    cancelled = {n for n in range(200) if n % 3 and futures[n].cancel()}
    pool.shutdown()
    assert {n for n in range(200) if not Path(f"ran.{n}").exists()} == cancelled
    assert not Path("ran").exists()


def test_cancelling_the_job_cancels_its_calls_and_later_ones_get_another(pool):
    alone = pool.options(cores="all")
    futures = [running(alone.submit(gate)), alone.submit(int)]
    futures[0].job.cancel()
    for future in futures:
        with pytest.raises(CancelledError):
            future.result()
    assert alone.submit(abs, -1).result() == 1


def test_only_the_executor_adds_to_its_job(pool):
    job = pool.submit(int).job
    with pytest.raises(berth.UsageError, match="calls of a Python executor"):
        job.add("line")
    with pytest.raises(berth.UsageError, match="cannot have ranks"):
        job.set(ranks=2)


def test_calls_that_need_a_process_of_their_own_get_one(pool):
    kept = pool.submit(int, "10")
    ranks = pool.options(ranks=2, launcher="none").submit(lambda x: x + int(os.environ["BERTH_RANK"]), kept)
    assert pool.submit(sum, ranks).result() == 21
    pool.options(stdout="out.txt").submit(print, "there").result()
    assert Path("out.txt").read_text() == "there\n"


def test_a_failure_passes_down_a_long_chain(pool):
    last = first = pool.submit(lambda: 1 / gate(0))
    for _ in range(3000):
        last = pool.submit(abs, last)
    Path("go").touch()
    assert isinstance(last.exception(), ZeroDivisionError) and last.exception() is first.exception()


def test_many_values_as_one_argument(pool):
    parts = [pool.submit(lambda n: gate(bytes([n]) * 40_000), n) for n in range(10)]
    whole = pool.submit(b"".join, parts)
    Path("go").touch()
    assert whole.result() == b"".join(bytes([n]) * 40_000 for n in range(10))


def test_no_call_sees_what_another_has_done_to_its_function_or_arguments(pool):
    def grow(items, _):
        items.append(0)
        return len(items)

    def scribble(view):
        before, view[0] = view[0], 9
        return type(view), before

    assert set(pool.map(partial(grow, []), range(20))) == {1}
    assert set(pool.map(lambda n, items=[]: grow(items, n), range(20))) == {1}
    count = 0

    def counter(_):
        nonlocal count
        count += 1
        return count

    assert set(pool.map(counter, range(20))) == {1}
    held = []
    assert set(pool.map(lambda n: grow(held, n), range(20))) == {1}
    shared = pool.put(pickle.PickleBuffer(bytearray(2 << 20)))
    assert {pool.submit(scribble, shared).result() for _ in range(3)} == {(mmap.mmap, 0)}


def test_a_map_of_an_endless_input_reads_only_so_far_ahead(pool):
    numbers = itertools.count()
    values = pool.map(operator.neg, numbers)
    assert list(itertools.islice(values, 2000)) == [-n for n in range(2000)]
    values.close()
    assert next(numbers) < 2000 + 4000
    numbers = itertools.count()
    assert next(pool.map(abs, numbers, buffersize=5)) == 0 and next(numbers) == 6


def test_at_shutdown_a_map_is_finished_unless_it_may_be_endless(client, caplog):
    with berth.Executor(client, reuse=True) as pool:
        pool.map(os.mkdir, (f"unread.{n}" for n in range(30)), buffersize=2)
        finite, endless = (pool.map(abs, inputs, buffersize=2) for inputs in (range(30), itertools.count()))
        assert (next(finite), next(endless)) == (0, 0)
    assert len(list(Path().glob("unread.*"))) == 30 and list(finite) == list(range(1, 30))
    with pytest.raises((RuntimeError, CancelledError)):
        list(endless)
    assert "left unfinished" in caplog.text


def test_a_map_that_is_read_while_another_thread_shuts_down_keeps_its_order(client):
    with concurrent.futures.ThreadPoolExecutor() as threads, berth.Executor(client, reuse=True) as pool:
        values = threads.submit(list, pool.map(abs, range(2000), buffersize=50))
    assert values.result() == list(range(2000))


def test_an_error_or_the_garbage_collector_ends_an_endless_map(client):
    with pytest.raises(KeyError), berth.Executor(client, reuse=True) as pool:
        cycle = [pool.map(abs, itertools.count(), buffersize=20)]
        cycle.append(cycle)
        next(cycle[0])
        with client._link._lock:
            del cycle
            gc.collect()
        raise KeyError(pool.map(abs, itertools.count(), buffersize=20))


def test_a_job_whose_calls_nobody_carries_is_cancelled(pool, home):
    future = running(pool.submit(gate))
    os.kill(*pids(home, "__calls"), signal.SIGKILL)
    assert isinstance(future.exception(), concurrent.futures.BrokenExecutor)
    assert future.job.wait().state == "cancelled"


@pytest.mark.parametrize("victim", ["server", "worker"])
def test_a_kill_in_the_middle_of_a_map_changes_no_value(server, home, victim):
    first = json.loads(cli("worker", "start", "--detach", "--json", "--topology", FOUR))
    with berth.Executor(server, reuse=True) as pool:
        values = pool.map(lambda n: n * n, range(4000), buffersize=300)
        for number, value in enumerate(values):
            assert value == number * number
            if number == 1000 and victim == "worker":
                os.kill(*pids(home, "__worker"), signal.SIGKILL)
                until(lambda: first["pid"] not in processes_of(home))
                cli("worker", "start", "--detach", "--topology", ONE)
            elif number in (1000, 2500) and victim == "server":
                os.kill(server_pid := json.loads(cli("server", "status", "--json"))["pid"], signal.SIGKILL)
                until(partial(is_dead, server_pid))
                cli("server", "start", "--detach")
        pid = pool.submit(os.getpid).result()
        cli("server", "stop", "--keep-workers")
        cli("server", "start", "--detach")
        cli("worker", "wait", "1")
    until(lambda: not is_alive(pid))
    assert number == 3999 and server.job("last").counts["succeeded"] == 4001


def test_with_its_only_worker_killed_the_executor_is_broken(home):
    with berth.Executor(reuse=True, cores="all") as pool:
        futures = [running(pool.submit(gate)), pool.submit(gate)]
        os.kill(*pids(home, "__worker"), signal.SIGKILL)
        for future in futures:
            with pytest.raises(concurrent.futures.BrokenExecutor, match="the local instance has stopped"):
                future.result()
    assert os.listdir(home / ".berth") == []


def test_the_job_of_a_killed_script_is_closed_and_its_calls_run(server):
    cli("worker", "start", "--detach", "--topology", ONE)
    with script("""
        pool = berth.Executor(berth.Client(), reuse=True)
        pool.submit(support.gate), pool.submit(os.mkdir, "ran")
        os.kill(os.getpid(), 9)
    """) as python:
        python.wait()
    Path("go").touch()
    assert server.job("last").wait().state == "succeeded" and Path("ran").exists()
