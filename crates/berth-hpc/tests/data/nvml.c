/* Stands in for libnvidia-ml.so.1: GPU 0 is busy, and GPU 1 is idle. */
#include <stdint.h>
#include <stdio.h>

struct utilization { unsigned gpu, memory; };
struct memory { unsigned version; unsigned long long total, reserved, free, used; };
enum { SUCCESS, INVALID_ARGUMENT = 2 };

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *device) {
    *device = index + 1;
    return index < 2 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(uintptr_t device, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-%s-0123", device == 1 ? "aaaa" : "bbbb");
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(uintptr_t device, struct utilization *rates) {
    *rates = (struct utilization){.gpu = device == 1 ? 93 : 0};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(uintptr_t device, struct memory *memory) {
    memory->total = 80ull << 30;
    memory->used = device == 1 ? 20ull << 30 : 0;
    return SUCCESS;
}
