"""The exceptions. The first three below `Error` stand for the command's exit codes 1, 2 and 3."""

from concurrent.futures.process import BrokenProcessPool


class Error(Exception):
    """The base of Berth's own exceptions."""

    # Tracebacks show the name by which users know each class.
    __module__ = "berth"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "berth"


class JobError(Error):
    """A job did not succeed."""


class UsageError(Error, ValueError):
    """Bad options or input. Nothing was started."""


class ServerError(Error):
    """The server or its store failed, or no server is running."""


class CallError(JobError, BrokenProcessPool):
    """A call ended with neither a value nor an exception, as when it is killed or passes a limit.

    Code written for a process pool catches it as a `BrokenProcessPool`, but the other calls go on.
    """


class RemoteTraceback(Error):
    """The `__cause__` of an exception that a call raised: its traceback there, as text."""
