"""Submitting to a server."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._errors import UsageError
from ._graph import Graph
from ._inputs import Inputs
from ._job import Job
from ._link import Link, invocation
from ._options import File, JobOptions, Word, command_words, flags, is_collection
from ._process import log
from ._stream import Stream

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Client:
    """One connection to the server of a state folder: `dir`, else `BERTH_DIR`, else `~/.berth`.

    Threads may share it, and it goes on when the server is restarted. What only reads also works on a
    folder whose server is not running.
    """

    # What to say when nothing serves the folder, if the command's advice does not fit.
    _no_server: str | None = None
    _last_too_large: str | None = None

    def __init__(self, dir: File | None = None) -> None:
        self._link = Link(flags({"dir": dir}), self._no_server)

    def __repr__(self) -> str:
        return f"<berth.Client of {self.dir}>"

    @property
    def dir(self) -> Path:
        """The state folder, as `berth --dir` takes it."""
        return self._link.dir

    def submit(
        self,
        command: Iterable[Word] | Graph | None = None,
        *,
        script: File | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Queues a job, as `berth submit` would here and now, and returns when it is on disk.

        Give a command as a list of words, a `Graph`, a `script` with `#BERTH` lines, or one of `shell`,
        `commands` and `workflow`. Options are the command line's, with `_` for `-`. With `stream`,
        tasks start while entries are still being made, and it returns when those have ended.
        """
        with Inputs() as inputs, contextlib.ExitStack() as stack:
            # Absolute, or it could be taken for a flag or for a program on the path.
            words = [] if script is None else [os.path.abspath(script)]
            if isinstance(command, Graph):
                if options.get("workflow") is not None:
                    raise UsageError("give only one of a graph and a workflow")
                words += flags({"name": "graph", "workflow": command._write(inputs)})
            elif is_collection(options.get("commands")):
                words += flags({"name": "commands"})
            stream = stack.enter_context(Stream(self._link, options)) if options.get("stream") else None
            words += flags(inputs.with_files(stream.options if stream else options))
            if command is not None and not isinstance(command, Graph):
                words += ["--", *command_words(command)]
            if stream:
                submitted = stream.submit(words)
            else:
                submitted = self._link.ask("submit", invocation=invocation(words), streams=False)
            job = self._job_of(submitted)
            if stream:
                stream.feed(job)
        return job

    def _job_of(self, submitted: Mapping[str, Any]) -> Job:
        job = Job(self._link, submitted["job"])
        if submitted["too_large"]:
            self._too_large(job, submitted["too_large"])
        return job

    def _too_large(self, job: Job, what: str) -> None:
        # Once for a whole loop of submissions.
        if what != self._last_too_large:
            self._last_too_large = what
            log.warning("tasks ask for %s; job %d waits until a worker has that", what, job.id)

    def job(self, id: int | str) -> Job:
        """The job with this id or name, or `"last"`. A name means the unfinished job, else the newest."""
        jobs = self.jobs(str(id))
        if len(jobs) != 1:
            raise UsageError(f"`{id}` stands for {len(jobs)} jobs")
        return jobs[0]

    def jobs(self, selection: str = "all") -> list[Job]:
        """The jobs that the command line would mean by this, such as `"1-5,8"`."""
        return [Job(self._link, id) for id in self._link.ask("select", selection=selection)]

    def close(self) -> None:
        """Hangs up. Jobs go on."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
