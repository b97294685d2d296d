/* A client of PMI-2, through Slurm's library. Each rank puts a key and checks those of all others.
 * It checks what the first rank of its node has left, and prints its rank, the size and the mapping.
 * With an argument, rank 1 aborts. */
#include <slurm/pmi2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(truth) if (!(truth)) return fprintf(stderr, "not so: %s\n", #truth), 99

/* With letters that separate things in PMI-1. */
#define VALUE "of rank=%d with spaces"

int main(int argc, char **argv) {
    int spawned, size, rank, application, length, found;
    char job[256], host[256], key[PMI2_MAX_KEYLEN];
    char value[PMI2_MAX_VALLEN], wanted[PMI2_MAX_VALLEN], mapping[PMI2_MAX_VALLEN];
    MUST(PMI2_Init(&spawned, &size, &rank, &application) == PMI2_SUCCESS && !spawned);
    MUST(PMI2_Job_GetId(job, sizeof job) == PMI2_SUCCESS);
    if (argc > 1 && rank == 1) PMI2_Abort(1, "as asked");

    sprintf(key, "key-%d", rank);
    sprintf(value, VALUE, rank);
    MUST(PMI2_KVS_Put(key, value) == PMI2_SUCCESS);
    MUST(PMI2_KVS_Fence() == PMI2_SUCCESS);
    for (int other = 0; other < size; other++) {
        sprintf(key, "key-%d", other);
        sprintf(wanted, VALUE, other);
        MUST(PMI2_KVS_Get(job, PMI2_ID_NULL, key, value, sizeof value, &length) == PMI2_SUCCESS);
        MUST(strcmp(value, wanted) == 0);
    }
    MUST(PMI2_KVS_Get(job, PMI2_ID_NULL, "absent", value, sizeof value, &length) != PMI2_SUCCESS);
    MUST(PMI2_Info_GetJobAttr("PMI_process_mapping", mapping, sizeof mapping, &found) == PMI2_SUCCESS && found);

    gethostname(host, sizeof host);
    if (atoi(getenv("BERTH_LOCAL_RANK")) == 0) MUST(PMI2_Info_PutNodeAttr("host", host) == PMI2_SUCCESS);
    MUST(PMI2_Info_GetNodeAttr("host", value, sizeof value, &found, 1) == PMI2_SUCCESS && found);
    MUST(strcmp(value, host) == 0);
    dprintf(1, "%d %d %s\n", rank, size, mapping);
    MUST(PMI2_Finalize() == PMI2_SUCCESS);
    return 0;
}
