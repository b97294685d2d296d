"""`Executor(cache=DIR)`: its files, and scripts that are run again."""

import concurrent.futures
import io
import os
import random
import resource
import signal
import sys
import threading
import tracemalloc
import types
from pathlib import Path

import numpy
import pytest

import berth
from berth import _segments
from berth._cache import MARKER, Cache
from berth._fingerprint import fingerprint
from support import FOUR, processes_of, script, until

A, B = b"a" * 16, b"b" * 16
MISS = (False, None)


@pytest.fixture
def opened():
    caches = []

    def opened():
        caches.append(Cache("cache"))
        return caches[-1]

    yield opened
    for cache in caches:
        cache.close()


def segments():
    return sorted(Path("cache").glob("*.values"))


def test_values_are_found_at_once_in_one_private_file_for_each_writer(opened):
    first, second = opened(), opened()
    keys = [fingerprint(number) for number in range(2000)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: (first, second)[n % 2].keep(keys[n], n), range(2000)))
    first.keep(A, None)
    assert first.find(keys[4]) == (True, 4)
    # Neither has been closed.
    third = opened()
    assert [third.find(key) for key in keys] == [(True, number) for number in range(2000)]
    assert (third.find(A), third.find(B)) == ((True, None), MISS)
    assert len(segments()) == 2
    assert {path.stat().st_mode & 0o077 for path in [Path("cache"), *Path("cache").iterdir()]} == {0}


def test_many_runs_do_not_hold_many_files_open(opened):
    for number in range(40):
        cache = opened()
        cache.close()
        cache.keep(fingerprint(number), number)
    before, cache = len(os.listdir("/proc/self/fd")), opened()
    assert [cache.find(fingerprint(number))[1] for number in range(40)] == list(range(40))
    assert len(os.listdir("/proc/self/fd")) - before < 20


def test_equal_calls_are_numbered_alike_in_every_run(opened):
    first, second = opened(), opened()
    keys = [first.key(A, ((), {})) for _ in range(300)]
    others = [second.key(B, ((), {})), second.key(A, ((1,), {}))]
    assert len({*keys, *others}) == 302
    assert [second.key(A, ((), {})) for _ in range(300)] == keys


def test_a_large_value_is_neither_copied_to_be_kept_nor_read_before_it_is_asked_for(opened):
    array = numpy.arange(4_000_000.0).reshape(2000, 2000).T
    tracemalloc.start()
    try:
        opened().keep(A, array)
        cache = opened()
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 8
    finally:
        tracemalloc.stop()
    found = cache.find(A)[1]
    assert (found == array).all()
    assert found.flags.writeable


@pytest.mark.parametrize("seed", range(4))
def test_damage_costs_exactly_the_records_that_it_touches(seed):
    chance = random.Random(seed)
    writer, records = _segments.Writer("."), []
    for number in range(12):
        # Some values are whole segments, and one is longer than a search reads at once.
        value = Path(writer.path).read_bytes() if number in (3, 6) else chance.randbytes(chance.randrange(60))
        value += bytes(70_000 * (number == 9))
        start = writer.append(key := chance.randbytes(16), [value[:7], value[7:]])
        records.append((key, value, range(start, os.path.getsize(writer.path))))
    writer.close()
    whole = Path(writer.path).read_bytes()

    def somewhere():
        return chance.choice(chance.choice(records)[2][:100])

    for _ in range(300):
        data = bytearray(whole[: chance.choice([len(whole), somewhere()])])
        flipped = {at for at in (somewhere() for _ in range(chance.randrange(4))) if at < len(data)}
        for at in flipped:
            data[at] ^= chance.randrange(1, 256)
        file = io.BytesIO(data)
        found = [(key, _segments.read(file, offset, key)) for key, offset in _segments.scan(file)]
        assert [record for record in found if record[1] is not None] == [
            (key, value)
            for key, value, span in records
            if span.stop <= len(data) and not any(at in span for at in flipped)
        ]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_damaged_or_unloadable_value_is_a_miss_until_it_is_kept_again(opened):
    cache = opened()
    cache.keep(A, "precious")
    cache.keep(B, Unloadable())
    [segment] = segments()
    segment.write_bytes(segment.read_bytes().replace(b"precious", b"previous"))
    Path("cache/folder.values").mkdir()
    os.mkfifo("cache/pipe.values")
    cache = opened()
    assert cache.find(A) == cache.find(B) == MISS
    cache.keep(A, "again")
    assert opened().find(A) == (True, "again")


class Diverged(Exception):
    def __init__(self, step):
        super().__init__(f"at step {step}")


def test_an_exception_that_is_a_value_keeps_its_message(opened):
    opened().keep(A, Diverged(3))
    assert repr(opened().find(A)[1]) == "Diverged('at step 3')"


def test_a_value_that_cannot_be_kept_is_warned_of_once_and_spoils_no_other(opened, caplog):
    cache, limits = opened(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        for value in [bytes(2 << 20), threading.Lock()] * 2:
            cache.keep(A, value)
        cache.keep(B, "small")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [full, unpicklable] = caplog.messages
    assert "File too large" in full
    assert "cannot be pickled" in unpicklable
    assert (opened().find(A), opened().find(B)) == (MISS, (True, "small"))


def test_nothing_is_kept_once_a_module_in_use_has_been_edited(opened, caplog, monkeypatch, home):
    def call():
        import edited  # noqa: F401

    edit = Path("edited.py").write_text
    monkeypatch.syspath_prepend(home)
    edit("X = 1")
    cache, before = opened(), fingerprint(call)
    edit("X = 1  # A comment.")
    cache.keep(A, 1)
    edit("X = 22")
    until(lambda: fingerprint(call) != before)
    cache.keep(B, 22)
    assert (cache.find(A), cache.find(B)) == ((True, 1), MISS)
    assert "edited while in use" in caplog.text


def test_an_unusable_folder_is_refused_with_the_cause(opened, monkeypatch):
    Path("file").touch()
    for folder, cause in (("file", "not a folder"), ("file/below", "Not a directory")):
        with pytest.raises(berth.UsageError, match=cause):
            Cache(folder)
    opened()
    Path("cache", MARKER).write_text("2\n")
    with pytest.raises(berth.UsageError, match="format '2'"):
        opened()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(berth.UsageError, match="another user owns it"):
        opened()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_segment_is_not_read(opened):
    opened().keep(A, 1)
    os.chown(*segments(), 12345, -1)
    assert opened().find(A) == MISS


def test_instances_come_back_as_those_of_todays_classes(opened, monkeypatch):
    code = """
class Top:
    def day(self): return {day}
def make(size):
    class Local:
        SIZE = size
    return Local
classes = Top, make(1), make(2)
"""

    def classes_of(day):
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(code.format(day=day), vars(main))
        fingerprint(main.classes)
        return main.classes

    opened().keep(A, [kind() for kind in classes_of(day=1)])
    today = classes_of(day=2)
    found = opened().find(A)[1]
    assert tuple(map(type, found)) == today
    assert found[0].day() == 2


START = f"""
import dataclasses, random, helper
def ran(name):
    with open("ran", "a") as file:
        print(name, file=file)
pool = berth.Executor(berth.local(topology={FOUR!r}), cache="cache", reuse=REUSE)
"""


@pytest.fixture(params=[True, False], ids=["reuse", "fresh"])
def start(request, monkeypatch):
    # Python takes a module that was edited within a second for unchanged.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("helper.py").write_text("def shift(x): return x + 1")

    def start(code):
        Path("ran").write_text("")
        return script(f"REUSE = {request.param}" + START + code)

    return start


def finish(process):
    """What it printed, and the calls that ran."""
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return output.splitlines(), sorted(Path("ran").read_text().split())


def test_a_killed_script_runs_only_the_rest(start):
    code = """
def step(n):
    if n >= 3:
        support.until(lambda: os.path.exists("go"))
    ran(n)
    return n * n
with pool:
    for value in pool.map(step, range(5)):
        print(value, flush=True)
"""
    with start(code) as process:
        assert [process.stdout.readline() for _ in range(3)] == ["0\n", "1\n", "4\n"]
        process.send_signal(signal.SIGKILL)
    until(lambda: not processes_of(Path.home()))
    Path("go").touch()
    assert finish(start(code)) == (["0", "1", "4", "9", "16"], ["3", "4"])


def test_only_what_has_changed_or_failed_runs_again(start):
    code = """
SCALE = 10
def same(x): return ran("same") or x
def edited(): return ran("edited") or 20
def scaled(): return ran("global") or SCALE
def helped(): return ran("helper") or helper.shift(0)
def given(x): return ran("argument") or x
def fail(): return ran("failure") or 1 / 0
with pool:
    calls = [(same, 5), (edited,), (scaled,), (helped,), (given, 30), (fail,)]
    *futures, failed = [pool.submit(*call) for call in calls]
    print(*[future.result() for future in futures], failed.exception())
"""
    changed = ["argument", "edited", "failure", "global", "helper"]
    assert finish(start(code)) == (["5 20 10 1 30 division by zero"], [*changed, "same"])
    Path("helper.py").write_text("def shift(x): return x + 2")
    code = code.replace("10", "11").replace("20", "21").replace("30", "31")
    assert finish(start(code)) == (["5 21 11 2 31 division by zero"], changed)


def test_futures_shared_values_chunks_samples_and_classes(start):
    code = """
@dataclasses.dataclass
class Point:
    x: int
    def moved(self): return ran("moved") or Point(self.x + 1)
def total(name, parts): return ran(name) or sum(parts)
def sample(): return ran("sample") or random.SystemRandom().random()
with pool:
    parts = [pool.submit(total, "put", pool.put([1, 2])), pool.submit(total, "part", [100])]
    print(pool.submit(total, "whole", parts).result())
    print(list(pool.map(total, ["chunk"] * 4, [[1], [2], [3], [100]], chunksize=2)))
    point = pool.submit(Point(0).moved).result()
    print(pool.submit(point.moved).result() == Point(2))
    print(*[future.result() for future in [pool.submit(sample) for _ in range(3)]])
"""
    output, ran = finish(start(code))
    assert output[:3] == ["103", "[1, 2, 3, 100]", "True"]
    assert (len(set(output[3].split())), len(ran)) == (3, 12)
    assert finish(start(code)) == (output, [])
    assert finish(start(code.replace("100", "200"))) == (
        ["203", "[1, 2, 3, 200]", *output[2:]],
        ["chunk", "chunk", "part", "whole"],
    )
    assert finish(start(code.replace("[1, 2]", "[1, 3]"))) == (["104", *output[1:]], ["put", "whole"])
