/* Sums, norms and softmaxes of rows (SGB_FAMILY_ROWS), computed in f32 from f32, bf16 or f16.
 * A row's results depend on that row alone, and are the same on every GPU and on the CPU.
 * Workspace makes long sums faster. Only a norm or softmax of rows beyond 2^30 elements needs it. */
#ifndef SGEMM_BI_ROWS_H
#define SGEMM_BI_ROWS_H

#include "plan.h"

#define SGB_ROW_SUM 0
#define SGB_ROW_MEAN 1
#define SGB_ROW_RMS_NORM 2
#define SGB_ROW_LAYER_NORM 3
#define SGB_ROW_SOFTMAX 4
#define SGB_ROW_LOG_SOFTMAX 5

/* On a contiguous x[rows, length]. A sum or a mean gives out[rows], and the others an `out` like x.
 * A forward sum or mean also takes x[rows, length, inner], and then gives out[rows, inner]. */
typedef struct SgbRows {
    uint64_t size;
    uint64_t out, x;
    uint64_t weight, bias; /* optional [length]: the norms' weight and the layer norm's bias */
    uint64_t mean, rstd;   /* f32 [rows]: the layer norm's mean, and the norms' reciprocal deviation */
    /* For the backward pass alone. */
    uint64_t grad;           /* of the forward pass's `out`, in `dtype` */
    uint64_t dweight, dbias; /* optional [length], which are overwritten */
    int64_t rows, length;
    int64_t inner; /* by default 1 */
    int32_t operation;
    int32_t dtype, out_dtype;
    int32_t parameter_dtype; /* of the weight, the bias and their gradients */
    float epsilon;
    int32_t reserved;  /* must be 0 */
    const char *force; /* as in SgbEngineOptions, for this call alone */
    int32_t contract;  /* 0 or SGB_CONTRACT, which mean the same */
    int32_t squared;   /* 1 for a forward sum or mean of the squares */
    /* For a forward RMS norm: the type that x is rounded to before the weight multiplies it, as
     * in Llama. By default SGB_F32, which rounds nothing. */
    int32_t normalized_dtype;
    int32_t reserved_2; /* must be 0 */
} SgbRows;

/* It writes `mean` and `rstd` if they are given. */
SGB_API int32_t sgb_rows(const SgbEngine *engine, const SgbRows *rows, const SgbLaunch *launch);
SGB_API int32_t sgb_rows_plan(const SgbEngine *engine, const SgbRows *rows, SgbPlan **plan);

/* Writes x's gradient to out[rows, length]. A norm reads x, `mean` and `rstd`, and its `out` is optional. For
 * a softmax, x is the forward pass's result. A sum or a mean has no x. */
SGB_API int32_t sgb_rows_backward(const SgbEngine *engine, const SgbRows *rows, const SgbLaunch *launch);
SGB_API int32_t sgb_rows_backward_plan(const SgbEngine *engine, const SgbRows *rows, SgbPlan **plan);

#endif
