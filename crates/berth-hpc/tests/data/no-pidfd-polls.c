/* Preloaded, it lets no process descriptor be polled, as on RHEL 8 before 8.7. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

int epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event) {
    char path[64], target[64] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    if (readlink(path, target, sizeof target - 1) < 0 || !strstr(target, "pidfd"))
        return syscall(SYS_epoll_ctl, epoll, operation, fd, event);
    close(creat("poll-refused", 0600));
    errno = EPERM;
    return -1;
}
