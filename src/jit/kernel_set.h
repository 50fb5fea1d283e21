// The loaded kernels of one operation family. The context must be current in both calls.
#ifndef SGB_JIT_KERNEL_SET_H
#define SGB_JIT_KERNEL_SET_H

#include "cuda/context.h"
#include "jit/compiler.h"

typedef struct {
    CuHandle module, function;
} SgbLoadedKernel;

typedef struct {
    SgbKernelSpec *specs;
    int count, cached;
    SgbLoadedKernel *by_slot;
} SgbKernelSet;

// Compiles and loads set->specs, whose slots are below `slots`. Free the set either way.
int32_t sgb_kernel_set_load(SgbKernelSet *set, int slots, const SgbCompiler *compiler,
                            const SgbContext *context);

// With a `driver` of NULL, only host memory is freed.
void sgb_kernel_set_free(SgbKernelSet *set, const SgbDriver *driver);

#endif
