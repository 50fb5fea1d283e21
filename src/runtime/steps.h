// What every planner produces and the one executor runs: a short list of kernel launches.
#ifndef SGB_PLAN_STEPS_H
#define SGB_PLAN_STEPS_H

#include <stdbool.h>
#include <stddef.h>

#include "base/device.h"
#include "dense/args.h"
#include "jit/spec.h"

enum { SGB_MAX_STEPS = 4, SGB_MAX_MAPS = 5, SGB_MAX_ARGS_BYTES = 1024 };
enum {
    SGB_SUPPORT_THREADS = 256,
    SGB_WORKSPACE_ALIGNMENT = 256,
    SGB_MAX_UNITS =
        INT32_MAX - 4096 // kernels count units, steps and coordinates in 32 bits, and may step past the end
};

// A tensor map for the executor to encode into a step's arguments. Boxes whose rows are 32, 64 or 128 bytes
// are swizzled by that width.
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
    bool support; // a plan is named after its first step that is not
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

// Limits the dense planner to variants first to end - 1, for the tier that those belong to.
typedef struct {
    int first, end;
} SgbForce;

// A step of one thread, for the caller to widen.
void sgb_start_step(SgbStep *step, int slot, const void *args, size_t size);

// Makes it a support step for kernels_src/common/cells.cuh.
void sgb_spread_over_cells(SgbStep *step, int64_t matrices, int64_t rows, int64_t cells);

// Takes a planner's steps one at a time, to run them or only to count them. After a failure it drops the
// rest.
typedef struct SgbSink SgbSink;
struct SgbSink {
    const SgbDevice *device;
    SgbForce force; // the engine's
    SgbWorkspace workspace;
    uint64_t reserved; // bytes of it; more than it has if the operation cannot do without
    int32_t status;
    int32_t (*launch)(SgbSink *sink, uint32_t family, SgbStep *step);
    int32_t (*upload)(SgbSink *sink, uint64_t to, uint64_t from, uint64_t bytes);
};

// `family` is the SGB_FAMILY_ bit that the step's slot belongs to.
void sgb_emit(SgbSink *sink, uint32_t family, SgbStep *step);
void sgb_emit_upload(SgbSink *sink, uint64_t to, uint64_t from, int64_t bytes);

// The most that sgb_reserve() could give now.
int64_t sgb_spare_bytes(const SgbSink *sink);

// The next bytes of the workspace, on SGB_WORKSPACE_ALIGNMENT.
uint64_t sgb_reserve(SgbSink *sink, int64_t bytes);

// How the engine learns an operation family's kernels.
typedef struct {
    const char *name;  // "dense"
    const char *macro; // "SGB_FAMILY_DENSE"
    int (*slots)(void);
    // False if this device has no kernel in the slot.
    bool (*describe)(const SgbDevice *device, int slot, SgbKernelSpec *spec);
    uint32_t needs; // the families whose kernels its plans run too
} SgbFamily;

// Starts the spec of a support kernel.
void sgb_start_spec(SgbKernelSpec *spec, uint32_t family, int slot, const char *name, const char *file);

// Gives the kernel the macro SGB_`name`.
void sgb_define(SgbKernelSpec *spec, const char *name, int value);

#endif
