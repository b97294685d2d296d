/* mpi-ends WAY: the ranks exchange data, and each prints its rank, the size of its world, the sum of
 * all ranks, its host and how many ranks share memory with it. WAY says how rank 1 ends:
 *
 *   well, abort, exit, kill, no-init, no-finalize
 *   hold    all wait for the file `go`, and then meet again
 *   spawn   all ask for one more process; only if compiled with -DSPAWN
 */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>

#include "mpi-finalize.h"

static const char *way;
static int is(const char *name) { return strcmp(way, name) == 0; }

/* Every pair talks, so every rank's address must have reached every other. */
static void exchange(int rank, int size) {
    int sent[size], received[size];
    for (int other = 0; other < size; other++) sent[other] = rank * size + other;
    MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
    for (int other = 0; other < size; other++)
        if (received[other] != other * size + rank) exit(99);
}

int main(int argc, char **argv) {
    int rank, size, sum, neighbours;
    char host[256];
    MPI_Comm node;
    way = argv[1];
    if (is("no-init") && atoi(getenv("BERTH_RANK")) == 1) return 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    exchange(rank, size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Comm_free(&node);
    gethostname(host, sizeof host);
    dprintf(1, "%d %d %d %s %d\n", rank, size, sum, host, neighbours);
    MPI_Barrier(MPI_COMM_WORLD);

    if (rank == 1 && is("abort")) MPI_Abort(MPI_COMM_WORLD, 5);
    if (rank == 1 && is("exit")) exit(3);
    if (rank == 1 && is("kill")) raise(SIGKILL);
    /* A rank that is still in the barrier would abort when it loses the other. */
    char through[64];
    snprintf(through, sizeof through, "through.%s", getenv("BERTH_JOB"));
    if (rank == 0 && is("no-finalize")) fopen(through, "w");
    while (is("no-finalize") && access(through, F_OK) != 0) usleep(2000);
    if (rank == 1 && is("no-finalize")) _exit(0);
    /* In a barrier they would spin for as long as Berth waits. */
    while (is("no-finalize")) pause();
    while (is("hold") && access("go", F_OK) != 0) usleep(20000);
#ifdef SPAWN
    char *arguments[] = {"well", NULL};
    MPI_Comm children;
    if (is("spawn"))
        MPI_Comm_spawn(argv[0], arguments, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &children, MPI_ERRCODES_IGNORE);
#endif
    MPI_Barrier(MPI_COMM_WORLD);
    /* Within a node nothing goes over TCP, so the library's own end is safe. */
    return neighbours == size ? MPI_Finalize() : finalize();
}
