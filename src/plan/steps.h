// What every planner produces and the one executor runs: a short list of kernel launches.
#ifndef SGB_PLAN_STEPS_H
#define SGB_PLAN_STEPS_H

#include <stdbool.h>
#include <stddef.h>

#include "base/device.h"
#include "base/kernel.h"
#include "common/args.h"

enum { SGB_MAX_STEPS = 4, SGB_MAX_MAPS = 5, SGB_MAX_ARGS_BYTES = 1024 };

// A tensor map for the executor to encode into a step's arguments. Its boxes are swizzled by their width.
typedef struct {
    size_t offset; // in the arguments
    uint64_t base;
    uint64_t sizes[3], strides[2]; // innermost first; in elements and in bytes
    uint32_t box[2];
    int element_bytes;
} SgbMapSpec;

typedef struct {
    _Alignas(64) unsigned char args[SGB_MAX_ARGS_BYTES]; // the kernel's one argument
    int slot;
    uint32_t grid[3], block[2], cluster, shared_bytes;
    int map_count;
    SgbMapSpec maps[SGB_MAX_MAPS];
} SgbStep;

typedef struct {
    SgbStep at[SGB_MAX_STEPS];
    int count;
} SgbSteps;

typedef struct {
    uint64_t base, bytes;
} SgbWorkspace;

// How the engine learns an operation family's kernels.
typedef struct {
    const char *name;  // "dense"
    const char *macro; // "SGB_FAMILY_DENSE"
    int (*slots)(void);
    // False if this device has no kernel in the slot.
    bool (*describe)(const SgbDevice *device, int slot, SgbKernelSpec *spec);
} SgbFamily;

#endif
