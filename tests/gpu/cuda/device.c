/* Which card this process sees, what it is like, and its context. */
#include <stdio.h>
#include <unistd.h>

#include "card.h"

Tally pretend_tally;
int pretend_context_is_broken; /* set by a test, as an illegal address would */
static __thread CUcontext current;

int card_capability(int card) {
    char *rest = getenv("PRETEND_CAPABILITIES");
    int capability = 0;
    while (card-- >= 0) capability = strtol(rest, &rest, 10);
    return capability;
}

/* Unless it is told otherwise, CUDA gives the number 0 to the fastest card. */
static int card_at_rank(int rank) {
    for (int card = 0; card_capability(card); card++) {
        int ahead = 0;
        for (int other = 0; card_capability(other); other++) {
            int lead = card_capability(other) - card_capability(card);
            ahead += lead > 0 || (lead == 0 && other < card);
        }
        if (ahead == rank) return card;
    }
    return -1;
}

int visible_card(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"), *order = getenv("CUDA_DEVICE_ORDER");
    if (visible && (!*visible || *visible == '-')) return -1;
    int number = visible ? atoi(visible) : 0;
    return order && strcmp(order, "PCI_BUS_ID") == 0 ? number : card_at_rank(number);
}

int card_attribute(CUdevice_attribute attribute) {
    int capability = card_capability(visible_card()), is_large = capability >= 80;
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability % 10;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return is_large ? 132 : 40;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return is_large ? 2048 : 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return is_large ? 32 : 16;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return (is_large ? 228 : 64) << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return (is_large ? 227 : 64) << 10;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
        case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return (is_large ? 50 : 4) << 20;
        case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return is_large ? 5120 : 256;
        case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2600000;
        case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1600000;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: return 512;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 0x7fffffff;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 0xffff;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
        case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 64 << 10;
        case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
        case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
        case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
        case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
        default: return 0;
    }
}

CUcontext the_context(void) {
    static char context[64];
    return (CUcontext)context;
}

void *new_handle(void) { return calloc(1, 256); }

CUresult cuInit(unsigned flags) {
    while (getenv("PRETEND_CUDA_HANGS") && visible_card() >= 0) sleep(1);
    return visible_card() < 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    COUNT(waits);
    return pretend_context_is_broken ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

/* As the pretend NVML has it. */
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    memcpy(uuid, "\0\0\xab\xc0\xfe\xed\xfa\xce\xca\xfe\x01\x23\x45\x67\x89\xab", sizeof *uuid);
    uuid->bytes[3] += visible_card();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { return cuDeviceGetUuid(uuid, device); }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_12_9, 0; }
CUresult cuDeviceGetCount(int *count) { return *count = visible_card() >= 0, 0; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = 0, 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { return snprintf(name, size, "Pretend"), 0; }
CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) { return snprintf(id, size, "0000:01:00.0"), 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { return *value = card_attribute(which), 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = the_context(), 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) { return *flags = *is_active = 0, 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, 0; }
CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -1, 0; }

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }
