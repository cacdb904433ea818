/* NVML for a machine with five cards. A file `driver` holds the CUDA version that its driver offers. */
#include <stdio.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, GPU_IS_LOST = 15 };

typedef struct { const char *uuid, *name; int major, minor, instance; } Device;

static Device cards[] = {
    {"GPU-a0a0a0a0-0000", "NVIDIA L4", 8, 9},
    {"GPU-b1b1b1b1-1111", "Tesla V100-SXM2-16GB", 7, 0},
    {"GPU-c2c2c2c2-2222", "NVIDIA A100-SXM4-40GB", 8, 0},
    {NULL}, /* It has fallen off the bus. */
    {"GPU-a0a0e4e4-4444", "Tesla T4", 7, 5},
};
static Device instances[] = {
    {"MIG-d0d0d0d0-0000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", .instance = 7},
    {NULL},
    {"MIG-d2d2d2d2-2222", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", .instance = 2},
};

int nvmlInitWithFlags(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text) { strcpy(text, "550.54.15"); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  FILE *file = fopen(FOLDER "/driver", "r");
  if (!file || fscanf(file, "%d", version) != 1) *version = 13000;
  if (file) fclose(file);
  return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = sizeof cards / sizeof *cards; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned at, Device **card) { *card = &cards[at]; return cards[at].uuid ? OK : GPU_IS_LOST; }
int nvmlDeviceGetUUID(Device *device, char *text) { strcpy(text, device->uuid); return OK; }
int nvmlDeviceGetName(Device *device, char *text) { strcpy(text, device->name); return OK; }
int nvmlDeviceGetCudaComputeCapability(Device *card, int *major, int *minor) {
  *major = card->major, *minor = card->minor;
  return OK;
}

int nvmlDeviceGetMigMode(Device *card, unsigned *now, unsigned *next) {
  *now = *next = 1;
  return card == &cards[2] ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(Device *card, unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned at, Device **instance) {
  *instance = &instances[at];
  return instances[at].uuid ? OK : NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(Device *instance, unsigned *id) { *id = instance->instance; return OK; }
int nvmlDeviceGetComputeInstanceId(Device *instance, unsigned *id) { *id = 0; return OK; }
