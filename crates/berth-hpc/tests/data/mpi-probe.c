/* Each rank prints its place as the kernel has it, in the form of `berth task info --json`,
 * after the size of its world and the sum of an all-reduce. With an argument, it then waits until
 * that file exists. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mpi-finalize.h"

/* Under srun, also a bare one, a rank of Open MPI 4.1 now and then crashes on a message that comes
 * while it is still in MPI_Init. So the ranks of a step first meet in a file of its name. */
static void await_the_others(int size) {
    const char *step = getenv("PMIX_NAMESPACE");
    if (!step || strncmp(step, "slurm.", 6) != 0) return;
    int file = open(step, O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (write(file, "", 1) != 1) exit(1);
    while (lseek(file, 0, SEEK_END) < size) usleep(2000);
}

int main(int argc, char **argv) {
    int rank, size, sum;
    char host[256], cpus[8192] = "", *end = cpus;
    cpu_set_t mask;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    await_the_others(size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    sched_getaffinity(0, sizeof mask, &mask);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &mask)) end += sprintf(end, end == cpus ? "%d" : ",%d", cpu);
    char line[9000];
    int length = sprintf(line, "%d %d \"rank\":%d,\"host\":\"%s\",\"cpus\":[%s]\n", size, sum, rank, host, cpus);
    if (write(1, line, length) != length) return 1;
    while (argc > 1 && access(argv[1], F_OK) != 0) usleep(20000);
    return finalize();
}
