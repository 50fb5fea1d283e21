/* Weighted sums of rows that an index picks (SGB_FAMILY_GATHER), computed in f64. They resize, pool and
 * sample images, and sum bags of embeddings. The bits are the same on every GPU and on the CPU. */
#ifndef SGEMM_BI_GATHER_H
#define SGEMM_BI_GATHER_H

#include "plan.h"

#define SGB_FAMILY_GATHER 0x80000U

/* out[r, j, i] is the sum of weights[t] x[r, sources[t], i], for t from starts[j] to before starts[j + 1].
 * A term whose source lies outside x is left out. */
typedef struct SgbGather {
    uint64_t size;
    uint64_t out;     /* [rows, out_length, inner] */
    uint64_t x;       /* [rows, length, inner] */
    uint64_t starts;  /* int64 [out_length + 1] */
    uint64_t sources; /* int64 [terms] */
    uint64_t weights; /* f64 [terms]; by default all are 1 */
    int64_t rows, length, out_length, terms;
    int64_t inner;            /* by default 1 */
    int32_t dtype, out_dtype; /* these may also be SGB_F64 and SGB_U8 */
} SgbGather;

SGB_API int32_t sgb_gather_sum(const SgbEngine *engine, const SgbGather *call, const SgbLaunch *launch);
SGB_API int32_t sgb_gather_sum_plan(const SgbEngine *engine, const SgbGather *call, SgbPlan **plan);

#endif
