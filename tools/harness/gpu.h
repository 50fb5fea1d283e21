// What programs need from the driver beyond the library's interface: streams, graphs and timing.
#ifndef SGB_HARNESS_GPU_H
#define SGB_HARNESS_GPU_H

#include "cuda/driver.h"
#include "harness/must.h"
#include "sgemm_bi.h"

// clang-format off
#define MORE_DRIVER_FUNCTIONS(X) \
    X(cuCtxCreate, (CuHandle *context, void *affinity, int affinity_count, unsigned flags, int device)) \
    X(cuCtxDestroy, (CuHandle context)) \
    X(cuCtxSetCurrent, (CuHandle context)) \
    X(cuStreamBeginCapture, (CuHandle stream, int mode)) \
    X(cuStreamEndCapture, (CuHandle stream, CuHandle *graph)) \
    X(cuGraphInstantiateWithFlags, (CuHandle *ready, CuHandle graph, uint64_t flags)) \
    X(cuGraphLaunch, (CuHandle ready, CuHandle stream)) \
    X(cuGraphDestroy, (CuHandle graph)) \
    X(cuGraphExecDestroy, (CuHandle ready)) \
    X(cuEventCreate, (CuHandle *event, unsigned flags)) \
    X(cuEventRecord, (CuHandle event, CuHandle stream)) \
    X(cuEventSynchronize, (CuHandle event)) \
    X(cuEventElapsedTime, (float *milliseconds, CuHandle start, CuHandle end)) \
    X(cuEventDestroy, (CuHandle event)) \
    X(cuMemcpyDtoDAsync, (uint64_t to, uint64_t from, size_t bytes, CuHandle stream)) \
    X(cuMemsetD8Async, (uint64_t to, unsigned char value, size_t bytes, CuHandle stream)) \
    X(cuMemGetInfo, (size_t *available, size_t *total))
// clang-format on

typedef struct {
    SGB_DRIVER_FUNCTIONS(SGB_FUNCTION_FIELD)
    MORE_DRIVER_FUNCTIONS(SGB_FUNCTION_FIELD)
} Cuda;

extern Cuda cuda;

// Fills in `cuda` and starts the driver.
int32_t cuda_open(void);

void cuda_must(const char *call, int result);
#define CUDA(name, ...) cuda_must(#name, cuda.name(__VA_ARGS__))

// Opens `cuda` and makes the primary context of the engine's GPU current in this thread.
void cuda_attach(const SgbEngine *engine);

SgbEngineInfo engine_info(const SgbEngine *engine);

// In CUDA's strictest mode, where any thread's allocation would break the capture.
void graph_begin(CuHandle stream);
// Gives a graph that is ready to launch.
CuHandle graph_end(CuHandle stream);
double graph_microseconds(CuHandle graph, CuHandle stream);

#endif
