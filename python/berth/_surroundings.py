"""What a call's process takes over from ours."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

from . import _callee
from ._callee.stage import Setup
from ._link import as_text, invocation
from ._options import flags
from ._parcels import Parcel


def _authkey() -> bytes | None:
    """Importing `multiprocessing` is slow, and only a manager's proxies need the key."""
    if "multiprocessing.managers" not in sys.modules:
        return None
    return bytes(sys.modules["multiprocessing"].current_process().authkey)


def _log_levels() -> dict[str, int] | None:
    """None if nothing handles records here. A call then prints its warnings, as any program does."""
    named = [
        each for each in list(logging.root.manager.loggerDict.values()) if isinstance(each, logging.Logger)
    ]
    handlers = (handler for logger in (logging.root, *named) for handler in logger.handlers)
    if all(isinstance(handler, logging.NullHandler) for handler in handlers):
        return None
    return {"": logging.root.level, **{logger.name: logger.level for logger in named if logger.level}}


def _now() -> tuple[Any, ...]:
    # Comparing `os.environ` itself would decode every variable, for every call.
    variables, root = vars(os.environ).get("_data", os.environ), logging.root
    has_managers = "multiprocessing.managers" in sys.modules
    return os.getcwd(), root.level, bool(root.handlers), has_managers, variables, sys.path, sys.argv


class Surroundings:
    """As they were when it was made."""

    def __init__(self, initializer: Parcel | None, prefix: str, *, has_live_output: bool) -> None:
        *rest, variables, search_path, argv = _now()
        self._then = (*rest, dict(variables), list(search_path), list(argv))
        self._invocation, self._initializer = invocation([]), initializer
        script = getattr(sys.modules["__main__"], "__file__", None)
        self._setup = Setup(
            search_path=[os.path.abspath(entry) for entry in sys.path],
            argv=list(map(str, sys.argv)),
            script=script and os.path.abspath(script),
            authkey=_authkey(),
            log_levels=_log_levels(),
            has_live_output=has_live_output,
            initializer=initializer and initializer.packed,
            prefix=prefix,
        )

    def setup(self, options: dict[str, Any]) -> tuple[Any, ...]:
        """Records reach us only among errors that are captured."""
        return tuple(self._setup._replace(log_levels=None) if options.get("stderr") else self._setup)

    def are_current(self) -> bool:
        return self._then == _now()

    def invocation(self, options: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
        """Of a job that runs `_callee` with these arguments."""
        main = os.path.join(os.path.dirname(_callee.__file__), "__main__.py")
        words = [*flags(options), "--", sys.executable, main, *arguments]
        return {**self._invocation, "words": [as_text(word) for word in words]}
