/* Allocations and copies. */
#include <pthread.h>
#include <sys/mman.h>

#include "card.h"

#define PAGE ((size_t)2 << 20)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t free_bytes(void) { return CARD_MEMORY - pretend_tally.bytes_in_use; }

static CUresult charge(long bytes) {
    pthread_mutex_lock(&lock);
    int fits = bytes <= (long)free_bytes();
    if (fits) pretend_tally.bytes_in_use += bytes;
    if (pretend_tally.bytes_in_use > pretend_tally.most_bytes) pretend_tally.most_bytes = pretend_tally.bytes_in_use;
    pthread_mutex_unlock(&lock);
    return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Zeros that cost the host nothing until they are touched, with their size just ahead of them. */
static void *untouched(size_t bytes) {
    char *mapped = mmap(NULL, bytes + 2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    size_t *aligned = (size_t *)(((size_t)mapped / PAGE + 1) * PAGE);
    aligned[-1] = bytes;
    return aligned;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    CUresult status = charge(bytes);
    if (!status) *address = (CUdeviceptr)untouched(bytes);
    return status;
}

CUresult cuMemFree(CUdeviceptr address) {
    size_t bytes = address ? ((size_t *)address)[-1] : 0;
    munmap((void *)address, bytes);
    return charge(-(long)bytes);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *kind, unsigned long long flags) {
    *handle = bytes;
    return charge(bytes);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr near, unsigned long long flags) {
    *address = (CUdeviceptr)untouched(bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle bytes) { return charge(-(long)bytes); }
CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *kind, CUmemAllocationGranularity_flags which) { return *bytes = PAGE, 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { return *bytes = CARD_MEMORY, 0; }
CUresult cuMemGetInfo(size_t *free, size_t *total) { return *free = free_bytes(), *total = CARD_MEMORY, 0; }
CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) { return *address = untouched(bytes), 0; }
CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags) { return *address = (CUdeviceptr)host, 0; }

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule module, const char *name) {
    if (address) *address = (CUdeviceptr)untouched(PAGE);
    if (bytes) *bytes = PAGE;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    if (which == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext *)value = the_context();
    else *(int *)value = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
    return CUDA_SUCCESS;
}

static CUresult copy(void *to, const void *from, size_t bytes) {
    COUNT(copies);
    memmove(to, from, bytes);
    return CUDA_SUCCESS;
}

/* XLA reads a loop's condition as a single byte. No kernel has computed it, so a test says what it is to be. */
const char *pretend_conditions = "";

/* Any other result is whatever lay in that memory before, which must not look like a fit that has diverged. */
static CUresult copy_to_host(void *to, CUdeviceptr from, size_t bytes) {
    copy(to, (void *)from, bytes);
    if (bytes == 1) *(char *)to = *pretend_conditions && *pretend_conditions++ == '1';
    int may_be_floats = bytes % sizeof(float) == 0 && bytes != sizeof(int64_t); /* TensorFlow reads back its settings */
    for (float *number = to; may_be_floats && (char *)number < (char *)to + bytes; number++)
        if (!(-100 < *number && *number < 100)) *number = 0;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) { return COUNT(waits), copy_to_host(to, from, bytes); }
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) { return copy_to_host(to, from, bytes); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) { return copy((void *)to, from, bytes); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) { return copy((void *)to, from, bytes); }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return copy((void *)to, (void *)from, bytes); }
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) { return cuMemcpyDtoD(to, from, bytes); }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) { return cuMemcpyDtoD(to, from, bytes); }

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
    while (count--) ((unsigned *)to)[count] = value;
    return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) { return cuMemsetD32(to, value, count); }
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) { return memset((void *)to, value, count), 0; }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) { return cuMemsetD8(to, value, count); }
