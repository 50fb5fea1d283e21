// The groups of a grouped GEMM. The host and the device both compile this file.
#ifndef SGB_KERNELS_GROUPED_ARGS_H
#define SGB_KERNELS_GROUPED_ARGS_H

#include "dense/args.h"

// With a K-major A the groups share out its rows, and each has a matrix of B's batch. Otherwise they share
// out the terms, and each has a matrix of the output's batch.
typedef struct {
    uint64_t offsets;
    int32_t count;
} SgbGroups;

typedef struct {
    SgbGemmArgs gemm;
    SgbGroups groups;
} SgbGroupedArgs;

typedef struct {
    SgbTmaGemmArgs tma;
    SgbGroups groups;
} SgbTmaGroupedArgs;

// Of the group that starts at `start`, within `size`, whatever its offset holds. One more group takes what is
// left.
SGB_INLINE int32_t sgb_group_end(const SgbGroups *groups, int32_t group, int32_t start, int32_t size) {
    const int32_t offset =
        group < groups->count ? ((const int32_t *)sgb_pointer(groups->offsets))[group] : size;
    return sgb_between(offset, start, size);
}

#endif
