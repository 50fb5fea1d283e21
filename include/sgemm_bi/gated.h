/* Gated activations (SGB_FAMILY_GATED), such as SwiGLU. They round to `dtype` wherever the
 * separate element-wise functions would. */
#ifndef SGEMM_BI_GATED_H
#define SGEMM_BI_GATED_H

#include "plan.h"

#define SGB_FAMILY_GATED 0x2000U

#define SGB_ACTIVATION_SILU 0
#define SGB_ACTIVATION_GELU 1
#define SGB_ACTIVATION_GELU_TANH 2
#define SGB_ACTIVATION_GELU_NEW 3 /* GPT-2's: the tanh approximation, rounded after each operation */

/* out = activation(gate) up, on matrices of [rows, length]. */
typedef struct SgbGated {
    uint64_t size;
    uint64_t out, gate;
    uint64_t up;               /* optional */
    uint64_t grad, dgate, dup; /* for the backward pass alone, which has `dup` if there is an `up` */
    int64_t rows, length;
    int64_t ld; /* of gate, up, dgate and dup; by default `length`, which out and grad always have */
    int32_t activation, dtype;
    const char *force;  /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
    uint64_t activated; /* optional: the backward pass writes `out` again here, so it need not be saved */
} SgbGated;

SGB_API int32_t sgb_gated(const SgbEngine *engine, const SgbGated *gated, const SgbLaunch *launch);
SGB_API int32_t sgb_gated_plan(const SgbEngine *engine, const SgbGated *gated, SgbPlan **plan);

/* Overwrites dgate and dup, and does not use `out`. */
SGB_API int32_t sgb_gated_backward(const SgbEngine *engine, const SgbGated *gated, const SgbLaunch *launch);
SGB_API int32_t sgb_gated_backward_plan(const SgbEngine *engine, const SgbGated *gated, SgbPlan **plan);

#endif
