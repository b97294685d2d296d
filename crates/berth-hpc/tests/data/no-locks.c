/* Preloaded, it makes file locks fail as they do on Lustre without `flock`, or on NFS without lockd. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

static int refuse(void) {
    close(creat("lock-refused", 0600));
    errno = ENOLCK;
    return -1;
}

int flock(int fd, int operation) { return refuse(); }

int fcntl(int fd, int command, ...) {
    va_list arguments;
    va_start(arguments, command);
    long argument = va_arg(arguments, long);
    va_end(arguments);
    if (command == F_GETLK || command == F_SETLK || command == F_SETLKW) return refuse();
    return syscall(SYS_fcntl, fd, command, argument);
}

int fcntl64(int fd, int command, ...) __attribute__((alias("fcntl")));
