"""What a cache takes for the same call, and what for another."""

import concurrent.futures
import dataclasses
import datetime
import functools
import importlib
import json
import os
import subprocess
import sys
import textwrap
import threading
import tracemalloc
import types
from collections import OrderedDict, defaultdict, deque
from fractions import Fraction
from pathlib import Path

import cloudpickle
import numpy
import pandas
import pytest

import berth
from berth import _sources
from berth._fingerprint import Keyed, fingerprint

# A script with most of what scripts have. Each number from 101 up can change the value of `call`.
SCRIPT = """
import abc, contextlib, dataclasses, enum, functools, logging, re, typing
from pathlib import Path
import helper, package.inner
from helper import by_name

T = typing.TypeVar("T")
GLOBAL = {"rate": 101, "words": {"a", "b", "c", "d"}, "pattern": re.compile("x102"), "path": Path("103")}
log = logging.getLogger("script")
Pair = typing.NamedTuple("Pair", [("a", int), ("b104", int)])

class Colour(enum.Enum):
    RED = 105
    BLUE = 2

class Base(abc.ABC, typing.Generic[T]):
    __slots__ = ("slot",)
    LIMIT = 106
    @abc.abstractmethod
    def step(self): ...
    @property
    def size(self): return 107
    @staticmethod
    def static(): return 108
    @classmethod
    def make(cls): return cls(109)

@dataclasses.dataclass(frozen=True)
class Model(Base):
    x: typing.Optional[int] = 110
    def step(self): return super().step() or 111
    @functools.cached_property
    def once(self): return 112

def even(n): return n == 113 or odd(n - 1)
def odd(n): return n != 114 and even(n - 1)

@functools.lru_cache(maxsize=None)
def remembered(n): return n * 115

def scaled(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*arguments): return factor * function(*arguments) + 116
        return wrapper
    return decorate

@scaled(117)
def decorated(): return 118

@contextlib.contextmanager
def managed(): yield 119

@functools.singledispatch
def dispatched(x): return 120
dispatched.register(int, lambda x: 121)

bound, partial = Model(122).step, functools.partial(even, 123)
members = {Model(124), Model(1), Model(2), *Colour, frozenset("abc"), ("a", frozenset("xyz")), odd}

def call(x, y=125, *, z=126):
    import lazy
    from package import late
    class Inner:
        field = 127
    log.info(x in {"p", "q", "r", "s128"}, [n + 129 for n in x], GLOBAL, Pair, members, bound, partial)
    return remembered, decorated, managed, dispatched, helper.f(x), by_name, package.inner.f, lazy.f, late.f
"""
MODULES = {
    "helper.py": """
import os, threading, deeper
from random import random
LOCK, SCALE, OTHER = threading.Lock(), os.environ.get("SCALE"), os.environ.get("OTHER")
def f(x):
    with LOCK: return deeper.g(x) + SCALE + random() + 130
def by_name(): return OTHER, 131
""",
    "deeper.py": "def g(x): return 132",
    "lazy.py": "import lazier\ndef f(): return 133",
    "lazier.py": "from package.starred import *\nX = 134",
    "package/__init__.py": "X = 135",
    "package/inner.py": "def f(): return 136",
    "package/late.py": "from .space import leaf\ndef f(): return 137",
    "package/space/leaf.py": "X = 138",
    "package/starred/__init__.py": "__all__ = ['listed']",
    "package/starred/listed.py": "X = 139",
}


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def run(home, monkeypatch):
    """Gives the fingerprint of a script's `call`, with its modules imported anew."""
    monkeypatch.syspath_prepend(home)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if str(home) in (_sources.loaded_file(name) or "")]:
            del sys.modules[name]

    def run(script, modules):
        write(modules)
        forget()
        _sources.look_again()
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(script, vars(main))
        return fingerprint(main.call)

    yield run
    forget()


def test_another_run_has_the_same_fingerprint_despite_hashes_lines_comments_and_file_name():
    def printed(name, seed, change):
        files = {name: SCRIPT + "print(fingerprint(call).hex())", **MODULES}
        files[name] = "from berth._fingerprint import fingerprint\n" + files[name]
        write({name: change(text) for name, text in files.items()})
        return subprocess.check_output([sys.executable, name], env={**os.environ, "PYTHONHASHSEED": seed})

    first = printed("one.py", "1", str)
    assert len(first) == 33
    assert (
        printed("two.py", "2", lambda text: "# Moved.\n\n" + text.replace("\ndef", "\n\n# A\ndef")) == first
    )


def test_every_change_that_can_reach_the_value_counts(run, monkeypatch):
    first = run(SCRIPT, MODULES)
    for number in map(str, range(101, 140)):
        changed = {name: text.replace(number, "999") for name, text in MODULES.items()}
        assert run(SCRIPT.replace(number, "999"), changed) != first, number
    for name in ("SCALE", "OTHER"):
        monkeypatch.setenv(name, "2")
        assert run(SCRIPT, MODULES) != first, name
        monkeypatch.delenv(name)
    assert run(SCRIPT + "UNUSED = 1\ndef plot(): ...", MODULES) == first


def test_the_command_line_counts_for_a_function_that_reads_it(run, monkeypatch):
    def marks(*words):
        monkeypatch.setattr(sys, "argv", ["script.py", *words])
        return [run(f"import sys\ndef call(): return sys.{name}", {}) for name in ("argv", "platform")]

    assert [one == other for one, other in zip(marks("1"), marks("2"))] == [False, True]


def test_using_and_sending_a_class_does_not_change_it(run):
    script = """
        import dataclasses, enum
        class Mode(enum.Flag):
            A, B = 1, 2
        def twice(x): return 2 * x
        @dataclasses.dataclass
        class Point:
            x: int
            tags: list = dataclasses.field(default_factory=list)
            def double(self): return Point(twice(self.x))
        def call(): return Point(twice(1)), Mode.A
    """
    first = run(textwrap.dedent(script), {})
    main = sys.modules["__main__"]
    # This replaces the methods of both classes by copies.
    cloudpickle.loads(cloudpickle.dumps((main.call(), main.Mode.A | main.Mode.B)))
    assert fingerprint(main.call) == first


def test_functions_that_differ_only_in_whom_they_call_differ(run):
    script = """
def link(next): return lambda: next()
one, two = link(link(link(lambda: 1))), link(link(link(lambda: 2)))
call = [%s]
"""
    assert run(script % "one, two", {}) != run(script % "two, one", {})


def test_a_library_counts_by_version_and_recorded_checksums(run, home, monkeypatch):
    monkeypatch.syspath_prepend(home / "site-packages")
    script = "def call():\n    import tool"
    record = "site-packages/some_tool-1.0.dist-info/RECORD"
    first = run(script, {"site-packages/tool/__init__.py": "", record: "tool/__init__.py,sha256=a,0"})
    assert run(script, {"site-packages/tool/__init__.py": "# Installed again."}) == first
    second = run(script, {record: "tool/__init__.py,sha256=b,0"})
    Path(record).parent.rename("site-packages/some_tool-1.1.dist-info")
    assert len({first, second, run(script, {})}) == 3
    assert "tool" not in sys.modules


def test_a_module_imported_by_its_name_as_text_counts(run):
    script = "import importlib\ndef call(): return importlib.import_module('plugin').X"
    assert run(script, {"plugin.py": "X = 1"}) != run(script, {"plugin.py": "X = 2"})


@dataclasses.dataclass
class Point:
    x: object


def different_things():
    row, grid = [0], numpy.arange(6).reshape(2, 3)
    cycle = []
    cycle.append(cycle)
    return [
        *(
            None,
            0,
            1,
            1.0,
            True,
            1 + 0j,
            0.0,
            -0.0,
            "1",
            b"1",
            bytearray(b"1"),
            10**5000,
            "\ud800",
            Fraction(1),
        ),
        *((), [], {}, set(), frozenset(), (1,), [1], {1}, {1.0}, frozenset({1}), deque([1]), range(1), cycle),
        *(("ab", "c"), ("a", "bc"), ([1], 2), ([1, 2],), [[]], [[], []], [[[]]], [row, row], [[0], [0]]),
        *([(row,), (row,)], [([0],), ([0],)], {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}),
        *(OrderedDict(a=1), OrderedDict(a=2), defaultdict(int), defaultdict(list), Point(1), Point(1.0)),
        *(datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), Path("a"), Path("b"), ValueError(1)),
        *(json, importlib, json.loads, json.dumps, min, max, int, float, "a".join, "b".join, str.join),
        *(functools.partial(min, 1), functools.partial(min, 2), numpy.sin, numpy.cos, numpy.mean, numpy.sum),
        *(grid, grid + 1, grid.T, grid.reshape(3, 2), grid.view(float), grid[:, ::2], grid[:, 1:], grid[:0]),
        *(numpy.asfortranarray(grid), grid.astype("M8[s]"), grid.astype("M8[D]"), grid.astype(object)),
        *((grid + 1).astype(object), numpy.array(1.0), numpy.float64(1), numpy.float32(1)),
        *(numpy.ma.masked_less(grid, 1), numpy.ma.masked_less(grid, 2)),
        *(numpy.random.default_rng(1), numpy.random.default_rng(2)),
        *(pandas.DataFrame({"a": [1], "b": [text]}) for text in "xy"),
        *(pandas.DataFrame({name: [1]}, index=[row]) for name in "ab" for row in (0, 1)),
    ]


def test_things_differ_from_each_other_and_equal_their_twins():
    marks = list(map(fingerprint, different_things()))
    assert [index for index, mark in enumerate(marks) if marks.count(mark) > 1] == []
    assert list(map(fingerprint, different_things())) == marks
    assert {len(mark) for mark in marks} == {16}


def test_numpys_own_generator_counts_by_its_state_once_it_is_seeded(monkeypatch):
    def marked(seed=None):
        monkeypatch.setattr(numpy.random.mtrand, "_rand", generator := numpy.random.RandomState())
        if seed:
            generator.set_state(numpy.random.RandomState(seed).get_state())
        return fingerprint(Point(generator))

    assert marked() == marked()
    assert len({marked(), marked(1), marked(2)}) == 3


def test_whether_equal_values_are_one_object_does_not_count():
    def make():
        return "".join(["a", "b"]), tuple([(1, 2), 3]), datetime.date(2020, 1, 1)  # noqa: C409

    assert fingerprint([make()] * 2) == fingerprint([make(), make()])


def test_deep_and_much_shared_structures_end():
    chain = shared = ()
    for _ in range(3000):
        chain, shared = [chain], (shared, shared)
    nodes = [Node(number) for number in range(12)]
    for node in nodes:
        node.neighbours = set(nodes)
    assert len({fingerprint(chain), fingerprint(chain[0]), fingerprint(shared), fingerprint(nodes)}) == 4


class Node:
    def __init__(self, number):
        self.number = number


def test_an_array_is_not_copied():
    array = numpy.zeros((2000, 2000))
    fingerprint(array[:1])
    tracemalloc.start()
    try:
        fingerprint([array, array.T, array[:, ::2]])
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 8
    finally:
        tracemalloc.stop()


def test_futures_and_shared_values_count_as_their_key_or_else_their_result():
    class Future(Keyed, concurrent.futures.Future):
        pass

    def keyed(key, kind):
        thing = kind()
        thing._key = key
        return fingerprint({"deep": [Point(thing)]})

    assert keyed(b"a", Keyed) == keyed(b"a", Future) != keyed(b"b", Future)
    for future in (Future(), concurrent.futures.Future()):
        with pytest.raises(berth.UsageError, match="unfinished future"):
            fingerprint([future])
        future.set_result([5])
        assert fingerprint(Point(future)) == fingerprint(Point([5]))


def test_what_cannot_be_pickled_raises(run):
    with pytest.raises(TypeError, match="pickle"):
        fingerprint([threading.Lock()])
    with pytest.raises(TypeError, match="pickle"):
        run("import threading\nlock = threading.Lock()\ndef call(): return lock", {})
