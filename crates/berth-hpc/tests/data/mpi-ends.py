"""What mpi-ends.c does, through mpi4py."""

import os
import signal
import socket
import sys
import time

way = sys.argv[1]
if way == "no-init" and os.environ["BERTH_RANK"] == "1":
    sys.exit(0)

from mpi4py import MPI  # noqa: E402

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
assert world.alltoall([(rank, other) for other in range(size)]) == [(other, rank) for other in range(size)]
neighbours = world.Split_type(MPI.COMM_TYPE_SHARED).size
os.write(1, f"{rank} {size} {world.allreduce(rank)} {socket.gethostname()} {neighbours}\n".encode())
world.Barrier()

through = f"through.{os.environ['BERTH_JOB']}"
if way == "no-finalize" and rank == 0:
    os.mkdir(through)
while way == "no-finalize" and not os.path.exists(through):
    time.sleep(0.002)
if rank == 1:
    if way == "abort":
        world.Abort(5)
    elif way == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif way in ("exit", "no-finalize"):
        os._exit(3 if way == "exit" else 0)
while way == "no-finalize" or (way == "hold" and not os.path.exists("go")):
    time.sleep(0.02)
if way == "spawn":
    world.Spawn(sys.executable, [__file__, "well"])
world.Barrier()
