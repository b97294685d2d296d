"""Saying a sweep, and reading its results."""

import csv
import io
import itertools
import math
import os
import random
from pathlib import Path

import pandas
import pytest

import berth
from support import FOUR, GATE, cli, until


def lines(job):
    return job.wait(check=True).output().splitlines()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.8, 1.0, "1.50"], "0.8 1.0 1.50"),
        (range(0, 5, 2), "0 2 4"),
        (range(-1, 2), "-1 0 1"),
        (range(3, 0, -1), "3 2 1"),
        ("08-10", "08 09 10"),
        ("a,b", "a b"),
        (["1-3"], "1-3"),
        (7, "7"),
    ],
)
def test_the_values_of_a_factor(client, values, expected):
    assert lines(client.submit(["echo", "{x}"], sweep={"x": values})) == expected.split()


def test_listed_values_arrive_unchanged(client):
    chance = random.Random(1)
    odd = ["@file", "a,b", "\\", "", "x\ny", "{x}", "$(id)", os.fsdecode(b"\xff")]
    odd += ["".join(chance.choices(",\\@1- ", k=3)) for _ in range(20)]
    job = client.submit(["printf", "%s|", "{x}"], sweep={"x": odd}).wait(check=True)
    assert b"".join(job.read()) == b"".join(os.fsencode(each) + b"|" for each in odd)
    assert [task.params["x"] for task in job.tasks()] == odd


def test_factors_multiply_in_their_order_and_fill_requests(client):
    job = client.submit(
        shell="echo {} {n} {a}",
        each_line=["p"],
        sweep={"n": [1, 2], "a": iter("xy")},
        cores="{n}",
    )
    assert [line.split() for line in lines(job)] == [["p", n, a] for n in "12" for a in "xy"]
    assert [len(task.cpus) for task in job.tasks()] == [1, 1, 2, 2]


def test_files_batches_and_entries_with_line_breaks(client):
    for name in ("a.in", "b.in", "c.dat"):
        Path(name).touch()
    assert lines(client.submit(["echo", "{}"], each_file=["*.in", "*.dat"], batch=2)) == [
        "a.in b.in",
        "c.dat",
    ]
    graph = berth.Graph()
    graph.add("only", ["printf", "%s|", "{}"], each_line=["a\nb", " "], null=True)
    for job in (
        client.submit(["printf", "%s|", "{}"], each_line=["a\nb", " "], null=True),
        client.submit(graph),
    ):
        assert job.wait(check=True).output() == "a\nb| |"


def test_a_template_is_filled_and_read_between_before_and_then(client):
    Path("in.txt").write_text("t is {t}\n")
    job = client.submit(
        ["cat"],
        sweep={"t": [1, 2]},
        cwd="runs/{t}",
        template=Path("in.txt"),
        stdin="in.txt",
        before="echo before",
        then="echo then {t}",
    )
    assert lines(job) == ["before", "t is 1", "then 1", "before", "t is 2", "then 2"]


def test_a_call_takes_the_options_that_fit_it(pool):
    failed = pool.client.submit(["false"])
    Path("input").write_text("fed\n")
    view = pool.options(after_any=failed, stdin="input", before="echo made > file")
    assert view.submit(lambda: (input(), Path("file").read_text())).result() == ("fed", "made\n")
    with pytest.raises(berth.UsageError, match="takes no `sweep`"):
        pool.options(sweep={"x": [1]})


def test_tasks_follow_their_own_or_any_end(client):
    first = client.submit(["test", "{x}", "!=", "b"], sweep={"x": ["a", "b"]})
    second = client.submit(["echo", "{x}"], after_each=first)
    assert lines(client.submit(["echo", "end"], after_any=[second])) == ["end"]
    assert ([task.state for task in second.tasks()], second.output()) == (["succeeded", "skipped"], "a\n")

    graph = berth.Graph()
    one = graph.add("one", ["test", "{x}", "!=", "b,c"], sweep={"x": ["a", "b,c"]})
    graph.add("last", ["true"], needs_any=graph.add("two", ["echo", "{x}"], needs_each=one))
    assert [(row["name"], row["x"], row["state"]) for row in client.submit(graph).wait().rows()] == [
        ("one[1]", "a", "succeeded"),
        ("one[2]", "b,c", "failed"),
        ("two[1]", "a", "succeeded"),
        ("two[2]", "b,c", "skipped"),
        ("last", None, "succeeded"),
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sweep": {"x": []}}, "x has no values"),
        ({"sweep": {"x": range(0)}}, "x has no values"),
        ({"sweep": {"x=y": [1]}}, "cannot have a `=`"),
        ({"sweep": {"x": ["a\0b"]}}, "NUL"),
        ({"sweep": {"n": [1, "many"]}, "cores": "{n}"}, "many"),
        ({"each_file": []}, "each_file is empty"),
        ({"each_line": ["a\0b"], "null": True}, r"each_line\[0\] is empty or has a NUL"),
        ({"stream": True}, "either each_line or commands"),
        ({"stream": True, "each_line": []}, "^each_line has no entries"),
    ],
)
def test_bad_input_is_refused_with_its_cause(client, options, words):
    with pytest.raises(berth.UsageError, match=words):
        client.submit(["true"], **options)
    assert not any(job.open for job in client.jobs())


def test_a_stream_starts_tasks_while_entries_are_being_made(client):
    def entries():
        for name in "abc":
            yield name
            until(Path(name).exists)

    job = client.submit(["touch", "{}"], each_line=entries(), stream=True)
    assert job.wait(check=True).counts["succeeded"] == 3
    assert lines(client.submit(commands=iter(["echo a", "echo b"]), stream=True)) == ["a", "b"]


def test_a_stream_whose_entries_fail_does_not_succeed(client):
    def entries():
        yield "a"
        until(Path("a").exists)
        raise KeyError("no more")

    with pytest.raises(KeyError, match="no more"):
        client.submit(["touch", "{}"], each_line=entries(), stream=True)
    job = client.job("last").wait()
    assert job.counts["succeeded"] == 1
    assert job.state != "succeeded"


def test_an_endless_stream_ends_with_its_job(client):
    def entries():
        for number in itertools.count():
            if number == 5000:
                client.job("endless").cancel()
            yield number

    job = client.submit(shell=f"{GATE} # {{}}", each_line=entries(), stream=True, name="endless")
    assert job.wait().state == "cancelled"


def test_rows_make_a_data_frame_with_the_columns_of_the_command_line(client):
    job = client.submit(
        shell="[ {seed} != 3 ] && printf 'z=%s\\nseed=9\\nstate=ok\\n' {temp} > $BERTH_RESULT",
        sweep={"temp": [0.5, 2], "seed": range(2, 4), "id": ["007"]},
    ).wait()
    frame = pandas.DataFrame(job.rows())
    printed = pandas.read_csv(io.StringIO(cli("results", "--csv", "--dir", client.dir)), dtype={"id": str})
    pandas.testing.assert_frame_equal(frame, printed, atol=1e-3)
    assert " ".join(frame) == "task temp seed id z result.seed result.state state wall_s cpu_s"
    assert frame[frame.state == "succeeded"].groupby("temp").z.sum().to_dict() == {0.5: 0.5, 2: 2}
    assert [row["task"] for row in job.select(where={"seed": 3}).rows()] == [2, 4]


def test_no_value_is_lost_on_its_way_into_a_row(client, caplog):
    written = [
        '{"b": 123456789012345678901, "a": [1, {"c": null}], "e": NaN}',
        f"e=1.5\nb={'9' * 5000}",
        "nonsense",
    ]
    for number, text in enumerate(written, 1):
        Path(str(number)).write_text(text)
    versions = [{"version": version} for version in ("1.1", "1.10", "2")]
    job = client.submit(shell="cat {task} > $BERTH_RESULT", table=versions).wait()
    first, second, third = rows = job.rows()
    assert [row["version"] for row in rows] == ["1.1", "1.10", "2"]
    assert (first["b"], first["a"], second["e"]) == (123456789012345678901, [1, {"c": None}], 1.5)
    assert math.isnan(first["e"]) and str(second["b"]) == "9" * 5000
    assert (third["e"], third["result_error"]) == (None, "line 1 is not of the form name=value")
    assert caplog.messages == [f"the result of task 1.3 is left out: {third['result_error']}"]
    assert list(first) == next(csv.reader(io.StringIO(cli("results", "--csv", "--dir", client.dir))))


def test_warnings_name_the_option_and_not_its_file(client, caplog):
    client.submit(["echo", "{}"], each_line=["a", " b"])
    assert [message.split(" starts")[0] for message in caplog.messages] == ["each_line line 2"]


def test_a_run_that_was_grown_shows_its_present_tasks():
    for values in ("a,b,c", "c,d"):
        cli("run", "--dir", "state", "--topology", FOUR, "--sweep", f"x={values}", "--", "echo", "{x}")
    with berth.Client("state") as client:
        job = client.job("last")
        assert [(row["task"], row["x"]) for row in job.rows()] == [(3, "c"), (4, "d")]
        assert [task.task for task in job.results()] == [task.task for task in job.select().wait()] == [3, 4]
