// The arguments of a running sum. The host and the device both compile this file.
//
// Elements come in groups of SGB_SCAN_GROUP, each with a running sum from +0. To that is added the running
// sum of the earlier groups' totals, which is found in the same way.
#ifndef SGB_KERNELS_SCAN_ARGS_H
#define SGB_KERNELS_SCAN_ARGS_H

#include "common/numbers.h"

enum { SGB_SCAN_GROUP = 16 };

typedef struct {
    uint64_t out, x;
    int64_t rows, length, inner;
    int32_t type, out_type;
    uint64_t totals; // on a GPU: f32 [rows, groups, inner], which are written if there is no `out`
} SgbScanArgs;

#endif
