/* The gated delta rule and Mamba-2's scan (SGB_FAMILY_DELTA). Each head has a state S of [key_dim,
 * value_dim], which a token first decays, S = exp(g) S, and then writes to. Its result is scale q S. */
#ifndef SGEMM_BI_DELTA_H
#define SGEMM_BI_DELTA_H

#include "plan.h"
#include "sequences.h"

#define SGB_FAMILY_DELTA 0x2000000U

#define SGB_RULE_DELTA 0  /* S += k^T beta (v - k S) */
#define SGB_RULE_MAMBA2 1 /* S += k^T beta v, where q is C, k is B, v is x and beta is dt */

#define SGB_DELTA_CHUNK 64 /* tokens */
#define SGB_DELTA_MAX_DIM 256

typedef struct SgbDelta {
    uint64_t size;
    uint64_t out;     /* [tokens, heads, value_dim] */
    uint64_t q, k;    /* [tokens, key_heads, key_dim] */
    uint64_t v;       /* [tokens, heads, value_dim] */
    uint64_t g, beta; /* [tokens, heads] */
    /* Optional [heads], both or neither. With them, g and beta are a layer's raw projections a and b:
     * dt = clamp(softplus(a + dt_bias), least_dt, most_dt), and the decay is exp(-exp(a_log) dt). The delta
     * rule's beta is then sigmoid(b). Mamba-2's is dt, and it has no b. */
    uint64_t a_log, dt_bias;
    /* For the backward pass alone, which takes no states. They are contiguous. */
    uint64_t dout, dq, dk, dv;
    uint64_t dg, dbeta; /* f32 [tokens, heads]. The sum of dg over the tokens is dt_bias's gradient. */
    uint64_t da_log;    /* likewise, if there is an a_log: each token's term of its gradient */
    SgbSequences sequences;
    int64_t heads, key_heads, key_dim, value_dim;
    int64_t decay_dim;                       /* 0 or 1: a head has one decay for each token */
    int64_t ld_q, ld_k, ld_v, ld_g, ld_beta; /* from token to token, in elements; by default dense */
    float scale;
    float least_dt, most_dt; /* a most_dt of 0 is no limit */
    int32_t rule, tier;
    int32_t dtype, g_dtype, beta_dtype, parameter_dtype; /* the last is that of a_log and dt_bias */
    int32_t reserved;
    const char *force; /* a variant, a backend or a CPU's instruction set, for this call alone */
} SgbDelta;

/* The size of one slot. It reads the rule, `dtype`, `heads` and the dimensions. */
SGB_API int32_t sgb_delta_state_bytes(const SgbDelta *delta, int64_t *bytes);

SGB_API int32_t sgb_delta(const SgbEngine *engine, const SgbDelta *delta, const SgbLaunch *launch);
SGB_API int32_t sgb_delta_plan(const SgbEngine *engine, const SgbDelta *delta, SgbPlan **plan);

/* Overwrites the gradients, and does not use `out`. */
SGB_API int32_t sgb_delta_backward(const SgbEngine *engine, const SgbDelta *delta, const SgbLaunch *launch);
SGB_API int32_t sgb_delta_backward_plan(const SgbEngine *engine, const SgbDelta *delta, SgbPlan **plan);

#endif
