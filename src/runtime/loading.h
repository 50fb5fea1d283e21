// Compiling kernels and loading them into an engine.
#ifndef SGB_RUNTIME_LOADING_H
#define SGB_RUNTIME_LOADING_H

#include "runtime/engine.h"

// Makes the engine's empty table of kernels.
int32_t sgb_start_kernels(SgbEngine *engine);

// Loads those that are not loaded yet. The list may repeat some.
int32_t sgb_load_kernels(const SgbEngine *engine, const SgbKernelId *kernels, int count);

// Compiles a kernel beside whatever other threads do, so that the call that needs it has only to load it. It
// never calls the driver. Gives false if another thread has claimed the kernel, or after a failure, which
// that call will meet again and report.
bool sgb_compile_ahead(const SgbEngine *engine, SgbKernelId id);

// The context must be current. With a `driver` of NULL, only host memory is freed.
void sgb_free_kernels(SgbEngine *engine, const SgbDriver *driver);

#endif
