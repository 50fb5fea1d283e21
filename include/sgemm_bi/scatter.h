/* Sums of rows into the rows that an index names (SGB_FAMILY_SCATTER). A target's bits
 * depend on its own terms and their order alone, and are the same on every GPU and on the CPU. */
#ifndef SGEMM_BI_SCATTER_H
#define SGEMM_BI_SCATTER_H

#include "plan.h"

#define SGB_FAMILY_SCATTER 0x200U

/* Adds alpha times the sum of every x[sources[i]] to out[targets[i]]. A stable sort of the index gives both
 * arrays. A target outside `out` is ignored, and a source is clamped to x. */
typedef struct SgbScatter {
    uint64_t size;
    uint64_t out;              /* [out_rows, width], which is read and written */
    uint64_t x;                /* [count, width] */
    uint64_t targets, sources; /* SGB_I64 [count]; the targets ascend */
    int64_t out_rows, count, width;
    int32_t dtype, out_dtype;
    float alpha;
    int32_t reserved;  /* must be 0 */
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbScatter;

SGB_API int32_t sgb_scatter_add(const SgbEngine *engine, const SgbScatter *call, const SgbLaunch *launch);
SGB_API int32_t sgb_scatter_add_plan(const SgbEngine *engine, const SgbScatter *call, SgbPlan **plan);

#endif
