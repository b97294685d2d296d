import concurrent.futures
import dataclasses
import datetime
import json
import os
import random
import re
import signal
import threading
from pathlib import Path

import pytest

import berth
from berth import _job, _options
from support import FOUR, GATE, ONE, cli, pids, until


def lines(job):
    return job.wait(check=True).output().splitlines()


def test_a_command_runs_with_its_options(client):
    Path("sub").mkdir()
    job = client.submit(
        shell="echo $BERTH_CPUS $MODE $(basename $PWD); echo oops >&2",
        cores=2,
        env={"MODE": 3},
        cwd=Path("sub"),
        name="first",
        time_limit=datetime.timedelta(minutes=5),
        gpus=None,
    )
    assert lines(job) == ["0,1 3 sub"]
    assert (job.name, job.state, job.output(stderr=True)) == ("first", "succeeded", "oops\n")
    assert client.job("last") == client.job(job.id) == job
    assert client.jobs() == [job]


def test_a_task_has_the_fields_of_the_command_line(client):
    [task] = client.submit(["true"]).wait().tasks()
    [listed] = json.loads(cli("task", "list", "--json", "--dir", client.dir))
    fields = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    assert {**fields, "job": task.job.id} == {**listed, "result": {}, "result_error": None}


def test_the_typed_options_are_those_of_the_command_line():
    listed = set(re.findall(r"^ +(?:-\w, )?--([a-z-]+)", cli("run", "--help-all"), re.MULTILINE))
    of_the_command = {"dry-run", "keep-order", "take-over", "rerun", "resubmit", "tag"}
    of_the_command |= {"dir", "last-run", "json", "help", "help-all"}
    typed = {*_options.JobOptions.__annotations__, *_options.WorkerOptions.__annotations__} - {"cpus"}
    assert {key.replace("_", "-") for key in typed} == listed - of_the_command


def test_each_submission_has_the_folder_and_the_variables_of_its_moment(client, monkeypatch):
    for name in ("a", "b"):
        Path(name).mkdir()
        monkeypatch.chdir(name)
        monkeypatch.setenv("NOW", name)
        assert lines(client.submit(shell="echo $NOW $(basename $PWD)")) == [f"{name} {name}"]
    assert lines(client.submit(shell="echo ${NOW-unset}", export=[])) == ["unset"]


@pytest.mark.parametrize(
    ("array", "ids"), [("2-4", "2 3 4"), (range(0, 7, 3), "0 3 6"), ([5, 9], "5 9"), (range(1), "0")]
)
def test_arrays(client, array, ids):
    assert lines(client.submit(["echo", "{task}"], array=array)) == ids.split()


def test_text_and_bytes_reach_the_task_and_come_back_unchanged(client):
    odd = ["a b", "$(touch x)", "'\"\\", "--cores", "é\t\x7f", os.fsdecode(b"\xff\x01")]
    expected = b"".join(os.fsencode(each) + b"|" for each in odd)
    for job in (
        client.submit(["printf", "%s|", *odd]),
        client.submit(["printf", "%s|", "{}"], each_line=iter(odd)),
        client.submit(["printf", "%s|", "{x}"], table=[{"x": each} for each in odd]),
    ):
        assert b"".join(job.wait(check=True).read()) == expected


def test_rows_stay_whole_whatever_they_hold(client):
    chance = random.Random(1)
    rows = [{name: "x" + "".join(chance.choices("\t;,|\"' \n#a", k=6)) for name in "ab"} for _ in range(30)]
    job = client.submit(["printf", "%s/%s/", "{a}", "{b}"], table=rows).wait(check=True)
    assert job.output() == "".join(f"{row['a']}/{row['b']}/" for row in rows)


def test_files_and_scripts_are_read_as_on_the_command_line(client):
    Path("rates.csv").write_text("rate\n0.5\n2\n")
    Path("job.sh").write_text("#!/bin/sh\n#BERTH --array 7-8 --cores 4\necho $BERTH_TASK $BERTH_CPUS\n")
    assert lines(client.submit(["echo", "{rate}"], table="rates.csv")) == ["0.5", "2"]
    assert lines(client.submit(script="job.sh", cores=3)) == ["7 0,1,2", "8 0,1,2"]
    assert lines(client.submit(commands=["echo a", "echo b"])) == ["a", "b"]


def test_long_output_comes_in_pieces(client):
    job = client.submit(["seq", 600_000]).wait()
    pieces = list(job.read())
    assert len(pieces) > 1
    assert b"".join(pieces).split() == [b"%d" % number for number in range(1, 600_001)]


def test_a_graph_runs_in_order_and_skips_what_follows_a_failure(client):
    graph = berth.Graph()
    first = graph.add("first", shell="echo 'a \"b\"\x7f' > made")
    each = graph.add("each", ["grep", "-c", "{}", "made"], each_line=iter("ab"), needs=first)
    bad = graph.add("bad", ["false"], needs=[each], gpus=8, alternatives=[{"cores": 2}])
    graph.add("never", ["true"], needs=[bad])
    for _ in range(2):
        job = client.submit(graph, env={"A": "b"}).wait()
        states = {task.name: task.state for task in job.tasks()}
        assert states == {
            **dict.fromkeys(["first", "each[1]", "each[2]"], "succeeded"),
            "bad": "failed",
            "never": "skipped",
        }
    assert job.output("each[2]") == "1\n"
    assert [task.cpus for task in job.tasks("failed")] == [[0, 1]]
    assert "`bad`, which it depends on, failed" in job.why("never")


def test_a_job_comes_after_another(client):
    first = client.submit(shell=f"{GATE}; echo made > file")
    second = client.submit(["cat", "file"], after=first)
    assert f"waits for job {first.id}" in second.why()
    Path("go").touch()
    assert lines(second) == ["made"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"core": 2}, "similar argument exists: '--cores'"),
        ({"time_limit": 30}, "a bare number is ambiguous"),
        ({"cores": 5}, "tasks ask for 5 cores"),
        ({"array": 10}, r"write range\(10\)"),
        ({"array": range(0)}, "array is empty"),
        ({"each_line": []}, "^each_line has no entries"),
        ({"each_line": ["a", "b\nc"]}, r"each_line\[1\] is blank or has a line break"),
        ({"each_line": ["a", "\0"]}, "^each_line line 2 has a NUL"),
        ({"each_line": "-"}, "standard input has no entries"),
        ({"each_line": "missing.txt"}, "cannot read missing.txt"),
        ({"table": [{"a": 1}, {"b": 2}]}, r"table\[1\] has the keys"),
        ({"after": 99}, "there is no job 99"),
    ],
)
def test_bad_input_is_refused_with_its_cause(client, options, words):
    with pytest.raises(berth.UsageError, match=words):
        client.submit(["true"], **options)
    assert client.submit(["true"]).wait().state == "succeeded"


def test_a_string_is_not_a_command(client):
    with pytest.raises(TypeError, match="write shell='echo hi'"):
        client.submit("echo hi")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"needs": "firts"}, "^task `second`: there is no task named `firts`; did you mean `first`"),
        ({"needs": "second"}, "^task `second`: there is a cycle"),
        ({"core": 1}, "^task `second`: unknown key `core`"),
    ],
)
def test_a_fault_in_a_graph_names_its_task(client, options, words):
    graph = berth.Graph()
    graph.add("first", ["true"])
    graph.add("second", ["true"], **options)
    with pytest.raises(berth.UsageError, match=words):
        client.submit(graph)


def test_results_come_as_tasks_finish(client):
    job = client.submit(
        shell=f"if [ {{task}} = 1 ]; then {GATE}; fi; echo {{task}}; [ {{task}} != 3 ]", array="1-4"
    )
    results = job.results()
    early = {task.task: (task.state, task.output()) for task in [next(results) for _ in range(3)]}
    assert early == {2: ("succeeded", "2\n"), 3: ("failed", "3\n"), 4: ("succeeded", "4\n")}
    Path("go").touch()
    assert [task.task for task in results] == [1]
    with pytest.raises(berth.JobError, match="Task 3 failed: it exited with code 1"):
        job.wait(check=True)


def test_results_of_several_pages_come_once_each(client):
    job = client.submit(["true"], array=range(4500))
    assert sorted(task.task for task in job.results()) == list(range(4500))


def test_ranges_behave_as_a_set():
    chance, ranges, left = random.Random(2), _job._Ranges(200), set(range(200))
    for index in chance.sample(range(200), 200):
        ranges.remove(index)
        left.remove(index)
        start = chance.randrange(200)
        listed = [each for first, end in ranges.since(start) for each in range(first, end)]
        assert listed == sorted(each for each in left if each >= start)


def test_waiting_times_out_and_cancelling_ends_it(client):
    job = client.submit(shell=GATE, array="1-1000000000")
    for wait in (lambda: job.wait(0.05), lambda: next(job.results(0))):
        with pytest.raises(TimeoutError):
            wait()
    job.cancel()
    assert job.wait().counts["cancelled"] == 1_000_000_000


def test_threads_share_the_one_connection(client, home):
    [bridge] = pids(home, "__bridge")
    held = client.submit(shell=GATE)
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        waiter = threads.submit(held.wait)
        echoes = list(threads.map(lambda number: lines(client.submit(["echo", number])), range(40)))
        Path("go").touch()
    assert echoes == [[str(number)] for number in range(40)]
    assert waiter.result().state == "succeeded"
    assert pids(home, "__bridge") == [bridge]


def test_an_interrupted_request_does_not_answer_the_next(client, home):
    jobs = [client.submit(["true"], name=name) for name in "ab"]
    [bridge] = pids(home, "__bridge")
    os.kill(bridge, signal.SIGSTOP)

    def interrupt():
        until(lambda: "poll" in Path(f"/proc/{os.getpid()}/wchan").read_text())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        jobs[0].name  # noqa: B018
    assert jobs[1].name == "b"


def test_without_a_server_the_error_says_what_to_do():
    with pytest.raises(berth.ServerError, match="start one with `berth server start --detach`"):
        berth.Client()


def test_a_client_outlasts_restarts_of_the_server(server):
    cli("worker", "start", "--detach", "--topology", FOUR)
    job = server.submit(shell=f"{GATE}; echo done")
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(lines, job)
        until(lambda: job.state == "running")
        cli("server", "stop", "--keep-workers")
        Path("go").touch()
        cli("server", "start", "--detach")
    assert waiter.result() == ["done"]

    cli("server", "stop")
    assert job.output() == "done\n"
    with pytest.raises(berth.ServerError, match="no server is running"):
        server.submit(["true"])
    cli("server", "start", "--detach")
    assert server.submit(["true"]).state == "waiting"


def test_a_request_that_no_worker_holds_gets_one_warning(server, caplog):
    cli("worker", "start", "--detach", "--topology", ONE)
    jobs = [server.submit(["true"], cores=2) for _ in range(3)]
    assert [job.state for job in jobs] == ["waiting"] * 3
    assert [message.startswith("tasks ask for 2 cores") for message in caplog.messages] == [True]


def test_waiting_asks_only_when_its_own_job_has_changed(client, home, monkeypatch):
    held, asked, ask = client.submit(shell=GATE), [], client._link.ask
    client.submit(["true"]).wait()

    def counting(*words, **fields):
        asked.append(fields.get("job"))
        return ask(*words, **fields)

    monkeypatch.setattr(client._link, "ask", counting)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(held.wait)
        for _ in range(20):
            client.submit(["true"]).wait()
        # The second is for the moment at which events begin to be heard.
        assert asked.count(held.id) <= 2
        [relay] = pids(home, "__events")
        os.kill(relay, signal.SIGKILL)
        (home / "go").touch()
        assert waiting.result().state == "succeeded"
