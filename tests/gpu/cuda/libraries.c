/* As much of the CUDA runtime, cuBLAS and cuDNN as the frameworks ask about. */
#include <driver_types.h>
#include <library_types.h>

#include "card.h"

#define ATTRIBUTE(name) card_attribute(CU_DEVICE_ATTRIBUTE_##name)

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Pretend",
        .totalGlobalMem = CARD_MEMORY,
        .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
        .minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR),
        .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
        .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
        .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
        .maxThreadsDim = {ATTRIBUTE(MAX_BLOCK_DIM_X), ATTRIBUTE(MAX_BLOCK_DIM_Y), ATTRIBUTE(MAX_BLOCK_DIM_Z)},
        .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y), ATTRIBUTE(MAX_GRID_DIM_Z)},
        .warpSize = ATTRIBUTE(WARP_SIZE),
        .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
        .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
        .clockRate = ATTRIBUTE(CLOCK_RATE),
        .memoryClockRate = ATTRIBUTE(MEMORY_CLOCK_RATE),
        .memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH),
    };
    return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    int version = card_capability(visible_card());
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return cudaSuccess;
}

int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count), *count ? cudaSuccess : cudaErrorNoDevice; }
int cudaGetDevice(int *device) { return *device = 0, 0; }
int cudaSetDevice(int device) { return cuCtxSetCurrent(the_context()); }
int cudaDeviceGetAttribute(int *value, int which, int device) { return *value = card_attribute(which), 0; }
int cudaRuntimeGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaDriverGetVersion(int *version) { return cuDriverGetVersion(version); }
int cudaMalloc(CUdeviceptr *address, size_t bytes) { return cuMemAlloc(address, bytes); }
int cudaFree(CUdeviceptr address) { return cuMemFree(address); }
int cudaMemGetInfo(size_t *free, size_t *total) { return cuMemGetInfo(free, total); }
int cudaMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return cuMemcpyDtoD(to, from, bytes); }
int cudaMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return cuMemcpyDtoD(to, from, bytes); }
int cudaMemsetAsync(CUdeviceptr to, int value, size_t bytes) { return cuMemsetD8(to, value, bytes); }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, 0; }
const char *cudaGetErrorName(int error) { return "pretend failure"; }
const char *cudaGetErrorString(int error) { return "pretend failure"; }
void *__cudaRegisterFatBinary(void *binary) { return new_handle(); }

static int part_of_version(libraryPropertyType part, int major, int minor) {
    return part == MAJOR_VERSION ? major : part == MINOR_VERSION ? minor : 0;
}

int cublasGetProperty(libraryPropertyType part, int *value) { return *value = part_of_version(part, 12, 9), 0; }
int cublasGetVersion_v2(void *handle, int *version) { return *version = 120900, 0; }
size_t cublasLtGetVersion(void) { return 120900; }
int cublasGetMathMode(void *handle, int *mode) { return *mode = 0, 0; }
int cublasGetPointerMode_v2(void *handle, int *mode) { return *mode = 0, 0; }
int cublasLtMatmulDescGetAttribute(void *about, int which, void *value, size_t bytes) { return memset(value, 0, bytes), 0; }
int cublasLtMatrixLayoutGetAttribute(void *about, int which, void *value, size_t bytes) { return memset(value, 0, bytes), 0; }

int cublasLtMatmulAlgoGetHeuristic(
    void *handle, void *product, void *a, void *b, void *c, void *d, void *preference, int wanted, void *found, int *count
) {
    const size_t result_bytes = 96;
    memset(found, 0, result_bytes);
    *count = 1;
    return 0;
}

int cudnnGetProperty(libraryPropertyType part, int *value) { return *value = part_of_version(part, 9, 30), 0; }
size_t cudnnGetVersion(void) { return 93000; }
size_t cudnnGetCudartVersion(void) { return CUDA_12_9; }
const char *cudnnGetErrorString(int error) { return "pretend failure"; }

/* This cuDNN starts, as a real one does on a card that it has no code for, and then cannot convolve. */
enum { CUDNN_STATUS_NOT_SUPPORTED = 3000 };
int cudnnBackendCreateDescriptor(void) { return CUDNN_STATUS_NOT_SUPPORTED; }
