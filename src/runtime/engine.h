// The engine, as the entry points see it.
#ifndef SGB_RUNTIME_ENGINE_H
#define SGB_RUNTIME_ENGINE_H

#include <pthread.h>
#include <stdatomic.h>

#include "cpu/cpu.h"
#include "cuda/context.h"
#include "jit/compiler.h"
#include "runtime/force.h"

typedef struct {
    uint32_t family; // of its op
    int slot;
} SgbKernelId;

// Gives its first index, or `count`.
static inline int sgb_find_kernel(const SgbKernelId *kernels, int count, SgbKernelId id) {
    int i = 0;
    while (i < count && (kernels[i].family != id.family || kernels[i].slot != id.slot))
        i++;
    return i;
}

// Who compiles a kernel: nobody yet, the call that needs it, or a thread that works ahead, which then has.
typedef enum { SGB_UNCLAIMED, SGB_FOR_A_CALL, SGB_COMPILING_AHEAD, SGB_COMPILED_AHEAD } SgbClaim;

typedef struct {
    _Atomic CuHandle function; // once it is set, nothing here changes
    _Atomic SgbClaim claim;
    SgbImage image; // with SGB_COMPILED_AHEAD, until it is loaded
    CuHandle module;
    bool cached;
    SgbKernelInfo info;
} SgbLoadedKernel;

typedef struct {
    uint64_t base, bytes;
} SgbWorkspace;

// All that changes after creation, which calls reach through a const engine.
typedef struct {
    pthread_mutex_t loading;
    pthread_mutex_t scratch;  // held while a call that uses the scratch is enqueued
    atomic_uint families;     // the ops whose kernels are all loaded
    SgbLoadedKernel *kernels; // every op's slots, one op after another
    int slots, first_slots[SGB_OP_COUNT];
    double load_seconds;
} SgbEngineState;

struct SgbEngine {
    int32_t device;
    int arithmetic, fp8_arithmetic; // of the tensor-core tier
    int threads;
    bool on_demand;
    SgbEngineState *state;

    const SgbCpuPath *cpu; // NULL on a GPU, which alone has what follows

    SgbContext context;
    CuHandle stream;
    bool owns_stream;
    SgbWorkspace scratch;
    SgbCompiler compiler;
    char *cache_dir;
    SgbForce forces[SGB_OP_COUNT];
};

static inline SgbLoadedKernel *sgb_loaded_kernel(const SgbEngine *engine, SgbKernelId id) {
    return &engine->state->kernels[engine->state->first_slots[sgb_op_index(id.family)] + id.slot];
}

// It need not be loaded, and then has no registers yet.
SgbKernelInfo sgb_describe_kernel(const SgbEngine *engine, SgbKernelId id);

// Checks the caller's options and fills in the defaults.
int32_t sgb_read_options(const SgbEngineOptions *given, SgbEngineOptions *options);

// Fails unless there is an engine and it may run the op with this bit.
int32_t sgb_engine_require(const SgbEngine *engine, uint32_t family);

SgbArchName sgb_engine_architecture(const SgbEngine *engine);

// Whether recorded results confirm the engine's tensor-core arithmetic.
bool sgb_engine_is_verified(const SgbEngine *engine);

#endif
