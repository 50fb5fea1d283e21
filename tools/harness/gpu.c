#include "harness/gpu.h"

Cuda cuda;

int32_t cuda_open(void) {
    int32_t status = SGB_OK;
#define FIND(name, parameters) status = status ? status : sgb_driver_find(#name, &cuda.name);
    SGB_DRIVER_FUNCTIONS(FIND)
    MORE_DRIVER_FUNCTIONS(FIND)
#undef FIND
    if (status != SGB_OK)
        return status;
    const SgbDriver errors = {.cuGetErrorName = cuda.cuGetErrorName,
                              .cuGetErrorString = cuda.cuGetErrorString};
    return sgb_driver_status(&errors, "cuInit", cuda.cuInit(0));
}

void cuda_must(const char *call, int result) {
    const char *name = NULL;
    if (result == 0)
        return;
    cuda.cuGetErrorName(result, &name);
    die("%s failed with %s (%d)", call, name ? name : "an unknown error", result);
}

SgbEngineInfo engine_info(const SgbEngine *engine) {
    SgbEngineInfo info = {.size = sizeof info};
    must(sgb_engine_info(engine, &info));
    return info;
}

void cuda_attach(const SgbEngine *engine) {
    const int device = engine_info(engine).device;
    CuHandle context = 0;
    if (!cuda.cuInit)
        must(cuda_open());
    CUDA(cuDevicePrimaryCtxRetain, &context, device);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuDevicePrimaryCtxRelease, device); // the engine keeps it alive
}

void graph_begin(CuHandle stream) {
    CUDA(cuStreamBeginCapture, stream, 0);
}

CuHandle graph_end(CuHandle stream) {
    CuHandle graph = 0, ready = 0;
    CUDA(cuStreamEndCapture, stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &ready, graph, 0);
    CUDA(cuGraphDestroy, graph);
    return ready;
}

double graph_microseconds(CuHandle graph, CuHandle stream) {
    CuHandle start = 0, end = 0;
    float milliseconds = 0;
    CUDA(cuEventCreate, &start, 0);
    CUDA(cuEventCreate, &end, 0);
    CUDA(cuEventRecord, start, stream);
    CUDA(cuGraphLaunch, graph, stream);
    CUDA(cuEventRecord, end, stream);
    CUDA(cuEventSynchronize, end);
    CUDA(cuEventElapsedTime, &milliseconds, start, end);
    CUDA(cuEventDestroy, start);
    CUDA(cuEventDestroy, end);
    return 1000.0 * milliseconds;
}
