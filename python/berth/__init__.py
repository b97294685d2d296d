"""Berth runs many tasks on the cores and GPUs that you hold, each in its exact place.

`Client` submits commands to a server, `local` starts an instance for the life of a `with` block, and
`Executor` runs Python functions on either.
"""

from ._client import Client
from ._errors import CallError, Error, JobError, RemoteTraceback, ServerError, UsageError
from ._executor import Executor
from ._future import Future
from ._graph import Graph
from ._job import Job
from ._local import local
from ._options import State
from ._parcels import Shared
from ._task import Task, Tasks

__all__ = [
    "CallError",
    "Client",
    "Error",
    "Executor",
    "Future",
    "Graph",
    "Job",
    "JobError",
    "RemoteTraceback",
    "ServerError",
    "Shared",
    "State",
    "Task",
    "Tasks",
    "UsageError",
    "local",
]
