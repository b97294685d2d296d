import os
import signal
from pathlib import Path

import pytest

import berth
from support import FOUR, GATE, pids, processes_of, script, until


def test_leaving_ends_tasks_and_removes_the_folder(home):
    with berth.local() as client:
        job = client.submit(shell=f"touch started; {GATE}")
        until(Path("started").exists)
    assert processes_of(home) == {}
    assert os.listdir(home / ".berth") == []
    with pytest.raises(berth.ServerError, match="closed"):
        job.wait()


def test_a_named_folder_is_kept_and_its_jobs_go_on():
    with berth.local("state") as client:
        client.submit(shell=f"touch started; {GATE}; echo $BERTH_ATTEMPT")
        until(Path("started").exists)
        with pytest.raises(berth.ServerError, match="in use"):
            berth.local("state")
    Path("go").touch()
    with berth.local("state") as client:
        client.job(1).wait(check=True)
    with berth.Client("state") as reader:
        assert reader.job(1).output() == "2\n"


def test_worker_options_apply():
    with berth.local(topology=FOUR, use_cpus=[1, 3], provide={"port": [81, 82]}) as client:
        job = client.submit(shell="echo $BERTH_CPUS $BERTH_RESOURCE_PORT", cores="all", resource={"port": 2})
        assert job.wait().output() == "1,3 81,82\n"


def test_a_node_that_is_down_is_not_waited_for_without_end(home, monkeypatch, caplog):
    Path("ssh").write_text('#!/bin/sh\n[ "$3" = up ] && exec sh -c "$4"\n')
    Path("ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(home), prepend=":")
    monkeypatch.setattr("berth._local.STRAGGLER_PATIENCE_S", 0)
    with berth.local(hosts=["up", "down"]) as client:
        client.submit(["true"]).wait(check=True)
    assert caplog.messages == ["only 1 of 2 workers have joined; going on with those"]
    with pytest.raises(berth.ServerError, match="has stopped"):
        berth.local(hosts="down")


def test_a_bad_option_leaves_nothing(home):
    with pytest.raises(berth.UsageError, match="--use-cpus names CPUs 9"):
        berth.local(topology=FOUR, use_cpus="9")
    assert os.listdir(home / ".berth") == []


@pytest.mark.parametrize("victim", ["__worker", "__instance"])
def test_nobody_waits_for_an_instance_that_was_killed(home, victim):
    with berth.local() as client:
        job = client.submit(shell=f"touch started; {GATE}")
        until(Path("started").exists)
        os.kill(*pids(home, victim), signal.SIGKILL)
        with pytest.raises(berth.ServerError, match="the local instance has stopped"):
            job.wait()
    assert os.listdir(home / ".berth") == []


def test_nothing_outlives_a_killed_python_even_if_it_has_forked(home):
    with script(f"""
        client = berth.local()
        if os.fork() == 0:
            support.until(lambda: os.path.exists("end"))
            os._exit(0)
        client.submit(shell="touch started; {GATE}").wait()
    """) as python:
        until(Path("started").exists)
        python.kill()
        until(lambda: list(processes_of(home)) == pids(home, "script.py"))
        Path("end").touch()
    assert os.listdir(home / ".berth") == []


def test_a_forked_child_can_use_the_client_and_does_not_stop_the_instance():
    with script("""
        with berth.local() as client:
            if os.fork() == 0:
                print(client.submit(["echo", "child"]).wait().output(), end="", flush=True)
                raise SystemExit
            os.wait()
            print(client.submit(["echo", "parent"]).wait().output(), end="")
    """) as python:
        assert python.communicate() == ("child\nparent\n", "")
