"""Changing jobs and tasks after submission."""

from pathlib import Path

import pytest

import berth
from support import FOUR, GATE, cli, until


def states(job):
    return [task.state for task in job.tasks()]


def test_an_optimiser_adds_a_point_and_waits_for_just_that(client):
    job = client.submit(
        shell=f"if [ {{x}} = 0 ]; then {GATE}; fi; echo y=$(({{x}} * 2)) > $BERTH_RESULT", open=True
    )
    slow, x = job.add({"x": 0}), 1
    for _ in range(3):
        [task] = job.add({"x": x}).wait(check=True)
        x = task.result["y"]
    assert (x, task.task, task.params, job.open) == (8, 4, {"x": "4"}, True)
    with pytest.raises(TimeoutError):
        slow.wait(0.05)
    Path("go").touch()
    job.close()
    assert [row["y"] for row in job.wait(check=True).rows()] == [0, 2, 4, 8]
    with pytest.raises(berth.UsageError, match="is not open"):
        job.add({"x": 1})


def test_every_source_can_be_added(client):
    def added(tasks):
        return [(task.task, task.output().strip()) for task in tasks.wait(check=True)]

    job = client.submit(["echo", "{}"], each_line=["a"], open=True)
    assert added(job.add("b", Path("c"))) == [(2, "b"), (3, "c")]
    assert added(job.add(each_line=["d\ne"], null=True)) == [(4, "d\ne")]
    assert added(job.add()) == []
    job = client.submit(["echo", "{a}{b}"], sweep={"a": [1], "b": [2]}, open=True)
    assert added(job.add(sweep={"b": [3, 4], "a": [5]})) == [(2, "53"), (3, "54")]
    with pytest.raises(berth.UsageError, match=r"have \{b\}, which these lack"):
        job.add({"a": 1})
    job = client.submit(["echo", "{task}"], array=[1], open=True)
    assert added(job.add(array=range(10, 15, 2))) == [(10, "10"), (12, "12"), (14, "14")]


def test_results_of_an_open_job_go_on_until_it_is_closed(client):
    job = client.submit(["echo", "{}"], open=True)
    results = job.results()
    for entry in "ab":
        job.add(entry)
        assert next(results).output() == f"{entry}\n"
    job.close()
    assert list(results) == []


def test_an_added_task_that_fits_nowhere_is_refused(client):
    job = client.submit(["true"], cores="{n}", open=True)
    with pytest.raises(berth.UsageError, match="5 cores"):
        job.add({"n": 5})
    [task] = job.add({"n": 4}).wait(check=True)
    assert task.params == {"n": "4"}


def test_waiting_for_tasks_can_check_them(client):
    job = client.submit(["test", "{}", "=", "good"], open=True)
    with pytest.raises(berth.JobError, match="exited with code 1"):
        job.add("good", "bad").wait(check=True)


def test_waiting_for_tasks_fails_without_a_server(server):
    tasks = server.submit(["echo", "{}"], open=True).add("a")
    cli("server", "stop")
    with pytest.raises(berth.ServerError):
        tasks.wait()
    cli("server", "start", "--detach")


def test_a_held_job_starts_nothing_and_then_has_its_new_request(client):
    job = client.submit(["echo", "{}"], open=True)
    job.hold()
    tasks = job.add("a")
    client.submit(["true"], cores="all").wait()
    assert (job.held, states(job)) == (True, ["waiting"])
    job.set(cores=3)
    job.release()
    assert ([len(task.cpus) for task in tasks.wait()], job.held) == ([3], False)


def test_tasks_are_held_cancelled_and_released(server):
    job = server.submit(["true"], sweep={"x": ["a", "b", "c", "d"]})
    assert job.select(where={"x": ["a", "b"]}).hold() == 2
    assert job.task(3).cancel()
    assert job.select([]).cancel() == 0
    cli("worker", "start", "--detach", "--topology", FOUR)
    assert job.task(4).wait().state == "succeeded"
    assert not job.task(4).cancel()
    assert [task.task for task in job.tasks("waiting") if task.held] == [1, 2]
    assert job.task(1).release()
    assert job.select("2").cancel() == 1
    assert states(job.wait()) == ["succeeded", "cancelled", "cancelled", "succeeded"]


def test_a_running_task_is_ended_and_the_others_go_on(client):
    job = client.submit(shell=GATE, array="5-6")
    until(lambda: job.counts["running"] == 2)
    job.task(5).cancel()
    assert job.task(5).wait().state == "cancelled"
    Path("go").touch()
    assert states(job.wait()) == ["cancelled", "succeeded"]


def test_failures_are_retried_by_cause_with_more(client):
    job = client.submit(
        shell="[ -e mended ] || case {x} in killed) kill -9 $$;; bad*) exit 1;; esac",
        sweep={"x": ["good", "killed", "bad1", "bad2", "bad3"]},
    ).wait()
    Path("mended").touch()
    assert job.retry(outcome="signalled", cores=2) == 1
    assert states(job.wait()) == ["succeeded", "succeeded", "failed", "failed", "failed"]
    assert job.retry(where={"x": ["good", "bad1"]}) == 1
    assert job.task(4).retry(cores=3)
    assert job.wait().retry() == 1
    assert [(task.attempts, len(task.cpus)) for task in job.wait(check=True).tasks()] == [
        (1, 1),
        (2, 2),
        (2, 1),
        (2, 3),
        (2, 1),
    ]
    assert job.retry() == 0


def test_a_name_finds_its_job(client):
    client.submit(["true"], name="scan").wait()
    job = client.submit(["echo", "{}"], name="scan", open=True)
    follower = client.submit(["true"], after="scan")
    assert client.job("scan") == job
    assert f"waits for job {job.id}" in follower.why()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda job: job.set(), "give what is to change"),
        (lambda job: job.set(cores="{x}"), "placeholders count only"),
        (lambda job: job.set(cwd="a"), "--cwd"),
        (lambda job: job.select(where={"y": 1}), "have only x"),
        (lambda job: job.select(where={"x": []}), "x is empty"),
        (lambda job: job.select(state=[]), "state is empty"),
        (lambda job: job.select(""), "empty name"),
        (lambda job: job.retry(outcome="oom"), "out_of_memory"),
        (lambda job: job.task(3), "has no task 3"),
        (lambda job: job.task("1-2"), "stands for 2 tasks"),
    ],
)
def test_a_bad_change_is_refused(client, change, words):
    job = client.submit(shell=GATE, sweep={"x": [1, 2]})
    with pytest.raises(berth.UsageError, match=words):
        change(job)
