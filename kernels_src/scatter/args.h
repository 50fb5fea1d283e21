// The arguments of a scatter. The host and the device both compile this file.
//
// A target's terms are added in order from +0, in groups of SGB_SCATTER_GROUP. The groups' sums are added
// likewise, level by level, so that one target with many terms still fills the GPU.
#ifndef SGB_KERNELS_SCATTER_ARGS_H
#define SGB_KERNELS_SCATTER_ARGS_H

#include "common/numbers.h"

enum { SGB_SCATTER_BITS = 5, SGB_SCATTER_GROUP = 1 << SGB_SCATTER_BITS };

typedef struct {
    uint64_t out, x, targets, sources;
    int64_t out_rows, count, width;
    int32_t type, out_type;
    float alpha;
    int32_t shift;        // on a GPU: a term of this level stands for 2^shift of x's
    uint64_t below, sums; // the f32 sums of the level below, and of this one
} SgbScatterArgs;

SGB_INLINE int64_t sgb_target(const SgbScatterArgs *args, int64_t position) {
    return ((const int64_t *)sgb_pointer(args->targets))[position];
}

SGB_INLINE uint64_t sgb_source_row(const SgbScatterArgs *args, int64_t position) {
    const int64_t source = ((const int64_t *)sgb_pointer(args->sources))[position];
    const int64_t row = source < 0 ? 0 : source < args->count ? source : args->count - 1;
    return args->x + (uint64_t)(row * args->width * sgb_type_size(args->type));
}

#endif
