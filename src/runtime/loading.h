// Compiling kernels and loading them into an engine.
#ifndef SGB_RUNTIME_LOADING_H
#define SGB_RUNTIME_LOADING_H

#include "runtime/engine.h"

// Makes the engine's empty table of kernels.
int32_t sgb_start_kernels(SgbEngine *engine);

// Loads those that are not loaded yet.
int32_t sgb_load_kernels(const SgbEngine *engine, const SgbKernelId *kernels, int count);

// The context must be current. With a `driver` of NULL, only host memory is freed.
void sgb_free_kernels(SgbEngine *engine, const SgbDriver *driver);

#endif
