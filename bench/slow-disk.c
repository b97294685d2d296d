/* Preloaded, it makes a folder as slow as a busy network file system: 20 ms for each sync, and 1 ms for
 * each open of a path that starts with $SLOW_FOLDER. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SLOW_SYNC(name) \
    int name(int fd) { \
        usleep(20000); \
        return ((int (*)(int))dlsym(RTLD_NEXT, #name))(fd); \
    }

#define SLOW_OPEN(name) \
    int name(const char *path, int flags, ...) { \
        va_list rest; \
        va_start(rest, flags); \
        int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
        va_end(rest); \
        const char *folder = getenv("SLOW_FOLDER"); \
        if (folder && strncmp(path, folder, strlen(folder)) == 0) usleep(1000); \
        return openat(AT_FDCWD, path, flags, mode); \
    }

SLOW_SYNC(fsync)
SLOW_SYNC(fdatasync)
SLOW_OPEN(open)
SLOW_OPEN(open64)
