/* Each OpenMP thread prints the CPUs that the kernel lets it use. */
#define _GNU_SOURCE
#include <omp.h>
#include <sched.h>
#include <stdio.h>

int main(void) {
#pragma omp parallel for ordered schedule(static, 1)
    for (int thread = 0; thread < omp_get_max_threads(); thread++) {
        cpu_set_t mask;
        sched_getaffinity(0, sizeof mask, &mask);
#pragma omp ordered
        for (int cpu = 0, left = CPU_COUNT(&mask); left > 0; cpu++)
            if (CPU_ISSET(cpu, &mask)) printf(--left ? "%d," : "%d\n", cpu);
    }
}
