/* finalize(): MPI_Finalize, or a way around it where it may hang. */
#include <mpi.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined MPICH && !defined I_MPI_VERSION && MPICH_NUMVERSION < 40100000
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
