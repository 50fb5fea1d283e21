/* Running sums (SGB_FAMILY_SCAN), in f32. An element's bits depend on its row up to that
 * element, and are the same on every GPU and on the CPU. */
#ifndef SGEMM_BI_SCAN_H
#define SGEMM_BI_SCAN_H

#include "plan.h"

#define SGB_FAMILY_SCAN 0x400U

/* Along the length of a contiguous x[rows, length, inner], to an `out` like it. */
typedef struct SgbScan {
    uint64_t size;
    uint64_t out, x;
    int64_t rows, length;
    int64_t inner; /* by default 1 */
    int32_t dtype, out_dtype;
} SgbScan;

SGB_API int32_t sgb_cumsum(const SgbEngine *engine, const SgbScan *call, const SgbLaunch *launch);
SGB_API int32_t sgb_cumsum_plan(const SgbEngine *engine, const SgbScan *call, SgbPlan **plan);

#endif
