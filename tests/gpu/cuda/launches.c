/* Streams, kernels and graphs. Whatever is queued is done at once. */
#include "card.h"

/* A function whose first argument receives a new handle. It ignores the others, so it need not declare them. */
#define CREATES(name) \
    int creates_##name(void **handle) __asm__(#name); \
    int creates_##name(void **handle) { return *handle = new_handle(), 0; }
#define COUNTS(name, what) \
    int counts_##name(void) __asm__(#name); \
    int counts_##name(void) { return COUNT(what), 0; }

CREATES(cuStreamCreate) CREATES(cuStreamCreateWithPriority) CREATES(cuEventCreate)
CREATES(cuModuleLoadData) CREATES(cuModuleLoadDataEx) CREATES(cuModuleLoadFatBinary) CREATES(cuModuleGetFunction)
CREATES(cuGraphCreate) CREATES(cuGraphClone) CREATES(cuGraphInstantiate) CREATES(cuGraphInstantiateWithFlags)
CREATES(cuGraphAddKernelNode) CREATES(cuGraphAddKernelNode_v2) CREATES(cuGraphAddChildGraphNode)
CREATES(cuGraphAddEmptyNode) CREATES(cuGraphAddMemcpyNode) CREATES(cuGraphAddMemsetNode)
CREATES(cuGraphAddNode) CREATES(cuGraphAddNode_v2) CREATES(cudaGetFuncBySymbol)
CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatrixLayoutCreate) CREATES(cublasLtMatmulPreferenceCreate) CREATES(cudnnCreate)

COUNTS(cuLaunchKernel, launches) COUNTS(cuLaunchKernelEx, launches) COUNTS(cuGraphLaunch, launches)
COUNTS(cudaLaunchKernel, launches)
COUNTS(cuStreamSynchronize, waits) COUNTS(cuEventSynchronize, waits) COUNTS(cudaStreamSynchronize, waits)

static __thread CUgraph captured;

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) { return captured = new_handle(), 0; }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { return *graph = captured, 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = 0, 0; }

CUresult cuStreamBeginCaptureToGraph(
    CUstream stream, CUgraph graph, const CUgraphNode *after, const CUgraphEdgeData *edges, size_t count, CUstreamCaptureMode mode
) {
    captured = graph;
    return CUDA_SUCCESS;
}

/* XLA refuses a captured graph that is empty. */
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    if (nodes && *count) nodes[0] = (CUgraphNode)graph;
    *count = 1;
    return CUDA_SUCCESS;
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) { return cuGraphGetNodes(graph, nodes, count); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { return *context = the_context(), 0; }
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) { return function(data), 0; }
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback function, void *data, unsigned flags) { return function(stream, 0, data), 0; }
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) { return *milliseconds = 0.01f, 0; }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int threads, size_t shared) { return *blocks = 2, 0; }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, CUfunction kernel, int threads, size_t shared, unsigned flags) { return *blocks = 2, 0; }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}
