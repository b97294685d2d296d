// hoard SHARED_MIB CHILDREN OWN_MIB UNTIL
//
// Fills SHARED_MIB, and forks CHILDREN that each fill OWN_MIB more. All hold it until UNTIL: so many
// milliseconds have passed, or else that file exists.
#include <ctype.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static void fill(const char *mib) {
    size_t bytes = (size_t)atol(mib) << 20;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    if (bytes && mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) exit(2);
}

static void hold(const char *until) {
    if (isdigit(*until)) usleep(atoi(until) * 1000);
    else while (access(until, F_OK)) usleep(20000);
}

int main(int count, char **words) {
    if (count != 5) return 2;
    fill(words[1]);
    for (int child = 0; child < atoi(words[2]); child++) {
        if (fork() == 0) {
            fill(words[3]);
            break;
        }
    }
    hold(words[4]);
    while (wait(NULL) > 0) {}
}
