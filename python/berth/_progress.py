"""A job's progress in a notebook: a picture in plain HTML, and the thread that keeps it up to date."""

from __future__ import annotations

import contextlib
import html
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ._errors import Error
from ._events import rest
from ._task import FINAL

if TYPE_CHECKING:
    from ._job import Job

# In the order of the bar. Each can be seen on a light and on a dark page.
COLOURS = {
    "succeeded": "#2e9e5b",
    "failed": "#d64545",
    "cancelled": "#c98a12",
    "skipped": "#9a6fd0",
    "running": "#3b82d6",
    "waiting": "#c0c4ca",
}
# Between two pictures. It looks live, and is far below the rate at which Jupyter drops messages.
PAUSE_S = 0.25


def counts_html(title: str, counts: Mapping[str, int]) -> str:
    """A title, a bar, and the counts that are not zero."""
    present = [(state, counts[state], colour) for state, colour in COLOURS.items() if counts.get(state)]
    total = sum(count for _, count, _ in present)
    # The least width shows one failure among a million.
    bar = "".join(
        f'<div style="width:{count / total:.2%};min-width:3px;background:{colour}"></div>'
        for _, count, colour in present
    )
    legend = " &ensp;".join(
        f'<span style="color:{colour}">&#9632;</span>&nbsp;{count:,} {state}'
        for state, count, colour in present
    )
    # The classes keep Jupyter from reading `$A and $B` in a name as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="max-width:40em">'
        f"<b>{html.escape(title)}</b>"
        f'<div style="display:flex;height:0.8em;margin:0.3em 0;background:#8882">{bar}</div>'
        f"{legend or 'no tasks'}</div>"
    )


def still(job: Job) -> str | None:
    """`None` if nothing is known of the job, which makes a notebook show its `repr`."""
    summary = _latest(job)
    return None if summary is None else _picture(job, summary)["text/html"]


def show(job: Job) -> None:
    """Displays the job, and goes on to update that output while it is unfinished."""
    from IPython.display import display

    if (summary := _latest(job)) is None:
        display({"text/plain": repr(job)}, raw=True)
        return
    handle = display(_picture(job, summary), raw=True, display_id=True)
    if handle and summary["state"] not in FINAL:
        threading.Thread(
            target=_follow,
            args=[job, summary, lambda picture: handle.update(picture, raw=True)],
            name="berth-progress",
            daemon=True,
        ).start()


def _latest(job: Job) -> Any:
    with contextlib.suppress(Error):
        return job._summary()
    return job._final_summary


def _picture(job: Job, summary: Any, remark: str = "") -> dict[str, str]:
    marks = [mark for mark in ("open", "held") if summary[mark]]
    title = f"Job {job.id}, {summary['name']}: {', '.join([summary['state'], *marks])}{remark}"
    counts = summary["counts"]
    text = ", ".join(f"{counts[state]:,} {state}" for state in COLOURS if counts.get(state))
    return {"text/html": counts_html(title, counts), "text/plain": f"{title}\n{text or 'no tasks'}"}


def _follow(job: Job, summary: Any, update: Callable[[dict[str, str]], None]) -> None:
    shown, ended = _picture(job, summary), threading.Event()

    def is_of_job(id: int, has_ended: bool) -> bool:
        if id == job.id and has_ended:
            ended.set()
        return id == job.id

    try:
        with job._link.listen(is_of_job) as listener:
            while True:
                ended.clear()
                began = time.monotonic()
                # Not through `_summary`, where a late answer could replace the end that `wait` has seen.
                summary = job._link.ask("job", job=job.id, awaited=True)
                look_s = time.monotonic() - began
                if (picture := _picture(job, summary)) != shown:
                    update(shown := picture)
                if summary["state"] in FINAL:
                    return
                rest(look_s)
                ended.wait(PAUSE_S)
                listener.wait()
    except Error as error:
        # A `with` block closes its client as soon as `wait` has returned.
        final = job._final_summary
        update(_picture(job, final) if final else _picture(job, summary, f" (no longer followed: {error})"))
