/* The task of `bench/run mpi`: two ranks that check an all-reduce. With an argument it ends at once,
 * which leaves the cost of starting a program that is linked with this library. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { RANKS = 2 };

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

/* Under srun, a rank of Open MPI 4.1 now and then crashes on a message that comes while it is still
 * in MPI_Init. So the ranks first meet in a file, and to be fair they do under every launcher. */
static void await_the_other(void) {
#ifdef OPEN_MPI
    const char *task = getenv("BERTH_TASK");
    int file = task ? open(task, O_WRONLY | O_CREAT | O_APPEND, 0600) : -1;
    if (write(file, "", 1) != 1) fail("cannot write the file in which the ranks meet");
    while (lseek(file, 0, SEEK_END) < RANKS) usleep(100);
#endif
}

int main(int argc, char **argv) {
    int rank, size, own, sum = 0;
    if (argc > 1) return 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != RANKS) fail("the ranks have not formed one world");
    await_the_other();
    own = 1 << rank;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (sum != (1 << RANKS) - 1) fail("the all-reduce has given a wrong sum");
    return MPI_Finalize();
}
