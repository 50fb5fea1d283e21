/* The gated RMS norm that ends a hybrid model's layer (SGB_FAMILY_GATED_NORM). */
#ifndef SGEMM_BI_GATED_NORM_H
#define SGEMM_BI_GATED_NORM_H

#include "plan.h"

#define SGB_FAMILY_GATED_NORM 0x8000000U

#define SGB_GATED_NORM_PIECE 8 /* rows */

/* out = norm(x) weight silu(gate), or with `gate_first` norm(x silu(gate)) weight. Rows are [groups, width],
 * and each group is normalised by itself. */
typedef struct SgbGatedNorm {
    uint64_t size;
    uint64_t out, x, gate;
    uint64_t weight; /* [groups, width], or with `shared_weight` [width] */
    /* For the backward pass alone. `shares` is f32 [rows / SGB_GATED_NORM_PIECE rounded up, groups, width],
     * and sums to the weight's gradient. */
    uint64_t dout, dx, dgate, shares;
    int64_t rows, groups, width;
    int64_t ld_gate; /* by default groups width, which the others always have */
    float epsilon;
    int32_t gate_first, shared_weight;
    int32_t dtype, parameter_dtype;
    int32_t reserved;
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbGatedNorm;

SGB_API int32_t sgb_gated_norm(const SgbEngine *engine, const SgbGatedNorm *norm, const SgbLaunch *launch);
SGB_API int32_t sgb_gated_norm_plan(const SgbEngine *engine, const SgbGatedNorm *norm, SgbPlan **plan);

/* Overwrites dx, dgate and the shares, and does not use `out`. */
SGB_API int32_t sgb_gated_norm_backward(const SgbEngine *engine, const SgbGatedNorm *norm,
                                        const SgbLaunch *launch);
SGB_API int32_t sgb_gated_norm_backward_plan(const SgbEngine *engine, const SgbGatedNorm *norm,
                                             SgbPlan **plan);

#endif
