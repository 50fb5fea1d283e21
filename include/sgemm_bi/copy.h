/* Copies, casts, fills and lookups of rows (SGB_FAMILY_COPY), in f32, bf16 and f16. */
#ifndef SGEMM_BI_COPY_H
#define SGEMM_BI_COPY_H

#include "plan.h"

#define SGB_FAMILY_COPY 0x20000U

/* Row i of `out` is row indices[i] of x, rounded to nearest even. A row that x lacks is filled with `value`,
 * so a call with no x is a fill. Every NaN becomes the contract's. */
typedef struct SgbCopy {
    uint64_t size;
    uint64_t out;     /* [rows, length] */
    uint64_t x;       /* optional [x_rows, length] */
    uint64_t indices; /* optional int64 [rows]; by default 0, 1, 2 and so on */
    int64_t rows, length;
    int64_t x_rows;     /* it is needed with `indices`; without, by default `rows` */
    int64_t ldout, ldx; /* by default `length` */
    int32_t dtype, out_dtype;
    float value;
    int32_t reserved;  /* must be 0 */
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbCopy;

SGB_API int32_t sgb_copy(const SgbEngine *engine, const SgbCopy *call, const SgbLaunch *launch);
SGB_API int32_t sgb_copy_plan(const SgbEngine *engine, const SgbCopy *call, SgbPlan **plan);

#endif
