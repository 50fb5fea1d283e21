// The engine, as the entry points see it.
#ifndef SGB_OPS_ENGINE_H
#define SGB_OPS_ENGINE_H

#include <pthread.h>
#include <stdatomic.h>

#include "cpu/cpu.h"
#include "jit/kernel_set.h"
#include "ops/dense/plan.h"
#include "runtime/registry.h"

// All that changes after creation, which calls reach through a const engine.
typedef struct {
    pthread_mutex_t loading;
    pthread_mutex_t scratch; // held while a call that uses the scratch is enqueued
    atomic_uint families;    // a family's kernels never change once its bit is set
    SgbKernelSet kernels[SGB_FAMILY_COUNT];
    double load_seconds;
} SgbEngineState;

struct SgbEngine {
    int32_t device;
    int arithmetic; // of the tensor-core tier
    int threads;
    SgbEngineState *state;

    const SgbCpuPath *cpu; // NULL on a GPU, which alone has what follows

    SgbContext context;
    CuHandle stream;
    bool owns_stream;
    SgbWorkspace scratch;
    SgbCompiler compiler;
    char *cache_dir;
    SgbForce force;
};

// Stand-ins for the driver and NVRTC, for tests. What is NULL is opened as usual.
typedef struct {
    const SgbDriver *driver;
    const SgbNvrtc *nvrtc;
} SgbPlatform;

int32_t sgb_engine_create_on(const SgbPlatform *platform, const SgbEngineOptions *options, SgbEngine **out);

// Checks the caller's options and fills in the defaults.
int32_t sgb_read_options(const SgbEngineOptions *given, SgbEngineOptions *options);

// Fails unless there is an engine and it has loaded the family.
int32_t sgb_engine_require(const SgbEngine *engine, SgbFamilyIndex family);

SgbArchName sgb_engine_architecture(const SgbEngine *engine);

// Whether recorded results confirm the engine's tensor-core arithmetic.
bool sgb_engine_is_verified(const SgbEngine *engine);

// The CPU path with this name; the fastest for NULL and "".
int32_t sgb_find_cpu_path(const char *name, const SgbCpuPath **path);

#endif
