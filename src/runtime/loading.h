// Compiling kernels and loading them into an engine.
#ifndef SGB_RUNTIME_LOADING_H
#define SGB_RUNTIME_LOADING_H

#include "runtime/engine.h"

// Makes the engine's empty table of kernels.
int32_t sgb_start_kernels(SgbEngine *engine);

bool sgb_kernels_are_loaded(const SgbEngine *engine, const SgbKernelId *kernels, int count);

// Loads those that are not loaded yet. The list may repeat some.
int32_t sgb_load_kernels(const SgbEngine *engine, const SgbKernelId *kernels, int count);

// The context must be current. With a `driver` of NULL, only host memory is freed.
void sgb_free_kernels(SgbEngine *engine, const SgbDriver *driver);

#endif
