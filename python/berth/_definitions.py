"""What a function, a class or a module consists of, as far as it can change a value."""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from . import _bytecode, _sources

# `Py_TPFLAGS_HEAPTYPE`. A class without it is written in C.
_MADE_AT_RUN_TIME = 1 << 9
# Python's bookkeeping in a class: positions, and caches that fill as it is used or pickled.
_BOOKKEEPING = frozenset(
    {
        *("__dict__", "__weakref__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
        *("__annotations_cache__", "_abc_impl", "_value2member_map_"),
    }
)
# The hidden generators whose methods these modules offer as functions.
_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))

_lock = threading.Lock()
# Those that went into a fingerprint and that no module has under their name, the latest last.
_local_classes: weakref.WeakKeyDictionary[type, None] = weakref.WeakKeyDictionary()


def is_found_by_name(thing: type | FunctionType) -> bool:
    found: object = sys.modules.get(thing.__module__)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing


def local_classes(module: str, name: str) -> list[type]:
    with _lock:
        return [kind for kind in _local_classes if (kind.__module__, kind.__qualname__) == (module, name)]


def is_of_script(thing: object) -> bool:
    """Such a function travels with the globals that it uses."""
    return isinstance(thing, FunctionType) and thing.__globals__.get("__name__") == "__main__"


def parts(thing: type | FunctionType | ModuleType) -> list[object]:
    if isinstance(thing, ModuleType):
        return _of_module(thing)
    return _of_class(thing) if isinstance(thing, type) else _of_function(thing)


def _of_module(module: ModuleType) -> list[object]:
    name = module.__name__
    found: list[object] = ["module", name, _sources.digest(name)]
    if name != "__main__" and sys.modules.get(name) is not module:
        # It cannot be imported, so it travels whole.
        found += [item for item in vars(module).items() if not item[0].startswith("__")]
    return found


def _of_class(kind: type) -> list[object]:
    module = str(kind.__module__)
    found: list[object] = ["class", module, kind.__qualname__, _sources.digest(module)]
    if not kind.__flags__ & _MADE_AT_RUN_TIME:
        return found
    if not is_found_by_name(kind):
        with _lock:
            _local_classes.pop(kind, None)
            _local_classes[kind] = None
    elif _sources.is_library(module):
        return found
    members = {name: member for name, member in vars(kind).copy().items() if name not in _BOOKKEEPING}
    # Python adds an empty one when somebody asks.
    if not members.get("__annotations__"):
        members.pop("__annotations__", None)
    return [*found, type(kind), kind.__bases__, members]


def _of_function(function: FunctionType) -> list[object]:
    # A wrapper has the `__module__` of what it wraps, but the globals of where it was written.
    scope = function.__globals__
    home = str(scope.get("__name__"))
    is_at_home = home in sys.modules and scope.get("__file__") == _sources.loaded_file(home)
    is_library = is_at_home and _sources.is_library(home)
    module = str(function.__module__)
    found: list[object] = ["function", module, function.__qualname__, is_at_home and _sources.digest(home)]
    if is_library and _sources.is_library(module) and is_found_by_name(function):
        return [*found, _sources.digest(module)]

    code = _bytecode.summary(function.__code__)
    found += [code.digest, function.__name__, function.__doc__, vars(function), _annotations(function)]
    found += [function.__defaults__, function.__kwdefaults__]
    used: dict[str, object] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        # It may not be filled yet.
        with contextlib.suppress(ValueError):
            used[f"cell {name}"] = cell.cell_contents
    if not is_library:
        used.update((name, scope[name]) for name in code.globals if name in scope)
        imported = (name for one in code.imports for name in one.candidates(scope.get("__package__")))
        found += [_sources.digest(name) for name in imported]
        # A call sees the script's command line.
        if {"argv", "parse_args", "parse_known_args"}.intersection(code.names):
            found.append(sys.argv[1:])
    if is_at_home and home != "__main__" and is_found_by_name(function):
        used = {name: _without_generator(value) for name, value in used.items()}
    return [*found, used, _attributes(used.values(), code.names)]


def _annotations(function: FunctionType) -> dict[str, Any]:
    # Since Python 3.14 they are evaluated only now, and may name what does not exist.
    try:
        return function.__annotations__
    except NameError:
        return {}


def _attributes(used: Iterable[object], names: tuple[str, ...]) -> dict[str, object]:
    """The present values of what may be meant by `helper.NAME`, which the source alone does not settle."""
    found: dict[str, object] = {}
    modules = [thing for thing in used if issubclass(type(thing), ModuleType)]
    for number, module in enumerate(modules):
        members = vars(module)
        if _sources.is_library(members.get("__name__", "")):
            continue
        for name in filter(members.__contains__, names):
            member = found[f"{number}.{name}"] = _without_generator(members[name])
            if issubclass(type(member), ModuleType) and member not in modules:
                modules.append(member)
    return found


def _without_generator(thing: object) -> object:
    """After `from random import gauss` in a module, the state of our generator never reaches a call."""
    if type(thing).__name__ in ("method", "builtin_function_or_method"):
        method: Any = thing
        for module, name in _GENERATORS:
            if method.__self__ is getattr(sys.modules.get(module), name, NotImplemented):
                return sys.modules[module], method.__name__
    return thing


def without_chance(thing: Any, kind: type) -> object:
    """What counts of those common objects whose pickle differs in every run for no reason, else `None`."""
    if kind.__name__ == "CPUDispatcher" and kind.__module__.startswith("numba."):
        states = thing._reduce_states() if hasattr(thing, "_reduce_states") else None
        return states and {name: state for name, state in states.items() if name != "uuid"}
    # Every distribution of SciPy holds it. Once the script has seeded it or drawn from it, its state counts.
    generator: Any = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    if thing is generator:
        bits = generator._bit_generator
        if seed := getattr(bits, "_seed_seq", None):
            is_untouched = pickle.dumps(type(bits)(seed).state) == pickle.dumps(bits.state)
            return "untouched" if is_untouched else None
    return None
