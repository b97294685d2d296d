/* Each rank prints its place as the kernel has it, in the form of `berth task info --json`,
 * after the size of its world and the sum of an all-reduce. With an argument, it then waits until
 * that file exists. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined MPICH && MPICH_NUMVERSION < 40100000
/* Sends a line of the protocol PMI-1, and waits for the answer. Meanwhile it may serve other ranks. */
static void ask_launcher(const char *line, int serves) {
    struct pollfd launcher = {.fd = atoi(getenv("PMI_FD")), .events = POLLIN};
    int has_message;
    if (write(launcher.fd, line, strlen(line)) < 0) exit(1);
    while (serves && poll(&launcher, 1, 2) == 0)
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &has_message, MPI_STATUS_IGNORE);
    for (char letter = 0; letter != '\n';)
        if (read(launcher.fd, &letter, 1) != 1) exit(1);
}

/* MPICH 4.0 over UCX's TCP hangs in MPI_Finalize now and then, also under a bare launcher: one rank
 * flushes its connections to others that already block in the launcher's barrier. So we take leave
 * of the launcher ourselves. Hydra would not accept a plain exit. */
static int finalize(void) {
    if (!getenv("PMI_FD")) return MPI_Finalize();
    ask_launcher("cmd=barrier_in\n", 1);
    /* One that still serves would complain of those that have gone. */
    ask_launcher("cmd=barrier_in\n", 0);
    ask_launcher("cmd=finalize\n", 0);
    _exit(0);
}
#else
#define finalize MPI_Finalize
#endif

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
