"""Makes this process look like the caller's, and runs calls in it.

The caller's script is not run again. Each function of it comes with a copy of the globals that it uses. The
data among the initializer's globals belongs to the process, and takes the place of such copies.
"""

from __future__ import annotations

import collections
import io
import sys
import types
from typing import Any, NamedTuple

from . import answers
from .answers import Answer
from .packing import Packed, Script, Unpacker, Write

# So many functions keep their globals from one call to the next.
MOST_FUNCTIONS = 64


class Setup(NamedTuple):
    search_path: list[str]
    argv: list[str]
    script: str | None
    # Lets the proxies of a `multiprocessing.Manager` connect.
    authkey: bytes | None
    # None if records are not to go to the caller.
    log_levels: dict[str, int] | None
    has_live_output: bool
    # With its arguments.
    initializer: Packed | None
    # How the paths of large values begin.
    prefix: str


class Call(NamedTuple):
    # Set if the function is kept for later calls.
    key: bytes | None
    # None if it is the first of the arguments, so that what they share stays one object.
    function: Packed | None
    # Those by position and those by name; of a chunk, a list of the former.
    arguments: Packed
    is_chunk: bool


class Stage(Unpacker):
    def __init__(self, setup: Setup) -> None:
        sys.path[:], sys.argv[:] = setup.search_path, setup.argv
        self._main = sys.modules["__main__"] = types.ModuleType("__main__")
        if setup.script:
            self._main.__file__ = setup.script
        if setup.authkey:
            import multiprocessing

            multiprocessing.current_process().authkey = setup.authkey
        if setup.log_levels is not None:
            from . import records

            records.forward(setup.log_levels)
        if setup.has_live_output and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        self._initializer = setup.initializer
        # The initializer's globals, and the names among them that are shared, by module.
        self._shared: dict[str, tuple[dict[str, Any], list[str]]] = {}
        # Of the call under way.
        self._scripts: list[Script] = []
        self._functions: collections.OrderedDict[bytes, tuple[Any, list[Script]]] = collections.OrderedDict()
        self._last_key: bytes | None = None

    def note(self, script: Script) -> None:
        self._scripts.append(script)

    def initialize(self, write: Write) -> Answer | None:
        """Gives the answer of every call if that fails."""
        if not self._initializer:
            return None
        answer = answers.of_call(self._initialize, write, answers.INITIALIZER_RAISED)
        self._scripts = []
        return None if answer[0] == answers.VALUE else answer

    def answer(self, call: Call, write: Write) -> Answer:
        answer = answers.of_call(lambda: self._run(call), write)
        self._scripts = []
        return answer

    def _initialize(self) -> None:
        initializer, arguments = self.unpack(self._initializer)
        spaces = dict(self._globals())
        definitions = (types.FunctionType, type, types.ModuleType)
        came = {module: dict(space) for module, space in spaces.items()}
        initializer(*arguments)
        for module, space in spaces.items():
            # A call has its own copy of a definition, which sees that call's globals.
            own = {name for name, thing in came[module].items() if isinstance(thing, definitions)}
            names = [name for name in space if name not in own or space[name] is not came[module][name]]
            self._shared[module] = space, [name for name in names if not name.startswith("__")]
        self._initializer = None

    def _globals(self) -> list[tuple[str, dict[str, Any]]]:
        """Of what has been unpacked, whose names it enters into `__main__`."""
        found = []
        for names, functions, _ in self._scripts:
            vars(self._main).update(names)
            found += [(module, function.__globals__) for module, function in functions.items()]
        return found

    def _function(self, key: bytes | None, packed: Packed) -> Any:
        if key is None:
            return self.unpack(packed)
        known = self._functions.get(key)
        # Classes are shared, and another function may have brought newer methods since.
        if not known or (key != self._last_key and any(has_classes for *_, has_classes in known[1])):
            known = self._functions[key] = self.unpack(packed), self._scripts
            if len(self._functions) > MOST_FUNCTIONS:
                self._functions.popitem(last=False)
        self._functions.move_to_end(key)
        self._scripts = list(known[1])
        return known[0]

    def _run(self, call: Call) -> object:
        if call.function is None:
            function, arguments = self.unpack(call.arguments)
        else:
            function, arguments = self._function(call.key, call.function), self.unpack(call.arguments)
        self._last_key, lent = call.key, []
        for module, space in self._globals():
            shared, names = self._shared.get(module, ({}, []))
            given = {name: shared[name] for name in names if name in shared}
            space.update(given)
            lent.append((space, given, shared))
        try:
            if call.is_chunk:
                return [function(*each) for each in arguments]
            return function(*arguments[0], **arguments[1])
        finally:
            for space, given, shared in lent:
                shared.update(
                    {name: space[name] for name in given if space.get(name, given[name]) is not given[name]}
                )
