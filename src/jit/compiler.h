// Turns kernel descriptions into images, from the disk cache or with NVRTC.
#ifndef SGB_JIT_COMPILER_H
#define SGB_JIT_COMPILER_H

#include "base/device.h"
#include "base/log.h"
#include "cuda/nvrtc.h"
#include "jit/image.h"
#include "jit/spec.h"

typedef struct {
    SgbNvrtc nvrtc;
    const char *cache_dir; // as in the engine's options
    int threads;
    SgbLog log;
    bool on_demand; // the log hears only of kernels that the cache lacks, and before they are compiled too
    bool must_cache;
} SgbCompiler;

// Sets the device's target: its own architecture, or PTX for an older one if NVRTC lacks that or
// the options ask for it.
int32_t sgb_choose_target(const SgbCompiler *compiler, const SgbEngineOptions *options, SgbDevice *device);

// Compiles in parallel, and fills in each kernel's registers and spills. Free the images either way.
int32_t sgb_compile_kernels(const SgbCompiler *compiler, const SgbDevice *device, SgbKernelSpec *specs,
                            int count, SgbImage *images);

// Accepts NULL.
void sgb_free_images(SgbImage *images, int count);

#endif
