"""An executor's options: laying one set over another, and refusing bad ones in Python's words."""

from __future__ import annotations

import difflib
import re
from typing import Any

from ._errors import ServerError, UsageError
from ._link import Link, as_text
from ._options import CallOptions, JobOptions, is_collection, values

NOT_FOR_CALLS = {"script", *JobOptions.__annotations__} - set(CallOptions.__annotations__)
OWN_KEYWORDS = (
    "reuse",
    "max_workers",
    "initializer",
    "initargs",
    "max_tasks_per_child",
    "cache",
    "live_output",
)
REPEATABLE = ("after", "after_any", "env", "resource", "launcher_arg", "template")

# Sets of flags that have been found good.
_checked: set[tuple[str, ...]] = set()
MOST_CHECKED = 1024


def laid_over(base: dict[str, Any], options: CallOptions) -> dict[str, Any]:
    """As on the command line, options that can be repeated add up."""
    laid = dict(base)
    for key, value in options.items():
        if key == "max_running":
            raise UsageError("an executor takes no `max_running`; give it `max_workers`")
        if key in NOT_FOR_CALLS:
            raise UsageError(f"a call is one task that runs a function, so it takes no `{key}`")
        if key in REPEATABLE:
            laid[key] = [*base.get(key, []), *([] if value is None else values(key, value))]
        else:
            # They are used again for every call, and a generator could be read only once.
            laid[key] = values(key, value) if is_collection(value) else value
    return laid


def check(link: Link, flags: tuple[str, ...]) -> None:
    """Only what can be told from the words. Files and workers may still come before the first call."""
    if not flags or flags in _checked:
        return
    try:
        link.ask("check", words=[as_text(flag) for flag in flags])
    except UsageError as error:
        raise in_keywords(error) from None
    except ServerError:
        # `submit` tells of that, or that the executor has been shut down.
        return
    if len(_checked) >= MOST_CHECKED:
        _checked.clear()
    _checked.add(flags)


def in_keywords(error: UsageError) -> UsageError:
    """`--time-limit <D>` becomes `time_limit`."""
    text = str(error)
    if unknown := re.match(r"unexpected argument '--([\w-]+)", text):
        key = unknown[1].replace("-", "_")
        similar = difflib.get_close_matches(key, [*CallOptions.__annotations__, *OWN_KEYWORDS], 1)
        return UsageError(
            f"there is no option `{key}`" + "".join(f"; did you mean `{each}`?" for each in similar)
        )

    def keyword(flag: re.Match[str]) -> str:
        key = (flag["quoted"] or flag["bare"]).replace("-", "_")
        if key not in JobOptions.__annotations__:
            return flag[0]
        return f"`{key}`"

    return UsageError(
        re.sub(r"'--(?P<quoted>[a-z-]+)(?: <[^']*>)?'|(?<![\w`'-])--(?P<bare>[a-z][a-z-]*)", keyword, text)
    )
