// What every planner produces and the one executor runs: kernel launches.
#ifndef SGB_RUNTIME_STEPS_H
#define SGB_RUNTIME_STEPS_H

#include <stdbool.h>
#include <stddef.h>

#include "arch/tensor_map.h"
#include "base/device.h"
#include "jit/spec.h"

enum { SGB_MAX_MAPS = 5, SGB_MAX_ARGS_BYTES = 1280 };

// Kernels count units, steps and coordinates in 32 bits, and may step past the end.
enum { SGB_MAX_UNITS = INT32_MAX - 4096 };

// A tensor map for the executor to encode into a step's arguments. Dimensions go from the innermost. Boxes
// whose rows are 32, 64 or 128 bytes are swizzled by that width, unless the rank is 1.
typedef struct {
    size_t offset; // in the arguments
    uint64_t base;
    int rank;
    int element_bytes; // 1, 2, or 4 for f32
    uint64_t sizes[SGB_MAX_MAP_RANK];
    uint64_t strides[SGB_MAX_MAP_RANK - 1]; // in bytes, from the second dimension on
    uint32_t box[SGB_MAX_MAP_RANK];
} SgbMapSpec;

typedef struct {
    _Alignas(64) unsigned char args[SGB_MAX_ARGS_BYTES]; // the kernel's one argument
    int slot;
    uint32_t grid[3], block[2], cluster, shared_bytes;
    bool support; // a plan is named after its first step that is not
    int map_count;
    SgbMapSpec maps[SGB_MAX_MAPS];
} SgbStep;

// A step of one thread, for the caller to widen.
void sgb_start_step(SgbStep *step, int slot, const void *args, size_t size);

// Makes it a support step for kernels_src/common/cells.cuh.
void sgb_spread_over_cells(SgbStep *step, int64_t matrices, int64_t rows, int64_t cells);

// Takes a planner's steps one at a time, to run them or only to look at them. After a failure it drops the
// rest.
typedef struct SgbSink SgbSink;
struct SgbSink {
    const SgbDevice *device;
    uint64_t workspace; // what the offsets from sgb_reserve() count from
    int32_t (*launch)(SgbSink *sink, uint32_t family, SgbStep *step);
    int32_t (*upload)(SgbSink *sink, uint64_t to, uint64_t from, uint64_t bytes); // may be NULL
    int32_t status;
};

// `family` is the SGB_FAMILY_ bit that the step's slot belongs to.
void sgb_emit(SgbSink *sink, uint32_t family, SgbStep *step);
void sgb_emit_upload(SgbSink *sink, uint64_t to, uint64_t from, int64_t bytes);

#endif
