/* Scaled dot-product attention (SGB_FAMILY_ATTENTION).
 *
 * A query's output depends on that query, and on the keys, values and mask from its first unmasked key to its
 * last, provided that masked keys and values are finite. A query with no unmasked key gives zeros. */
#ifndef SGEMM_BI_ATTENTION_H
#define SGEMM_BI_ATTENTION_H

#include "plan.h"

#define SGB_ATTENTION_MAX_DEPTH 256

/* [batch, heads, positions, head_dim], with adjacent elements along head_dim. Strides count elements, and 0
 * repeats an input. */
typedef struct SgbHeads {
    uint64_t base;
    int64_t batch_stride, head_stride, row_stride;
} SgbHeads;

#define SGB_MASK_NONE 0
#define SGB_MASK_BOOLEAN 1  /* bytes, where 0 is masked */
#define SGB_MASK_ADDITIVE 2 /* in `mask_dtype`, whose lowest value and minus infinity are masked */

typedef struct SgbAttention {
    uint64_t size;
    SgbHeads out, q, k, v;
    SgbHeads mask; /* [batch, heads, queries, keys] */
    /* f32 [batch, heads, queries, 2], which only a backward pass needs: each query's largest score, and the
     * reciprocal of its sum of weights. */
    uint64_t statistics;
    SgbHeads dout, dq, dk, dv; /* for the backward pass alone */
    int64_t batch, heads;
    int64_t key_heads; /* num_kv_heads; it divides `heads`, which is the default */
    int64_t queries, keys;
    int64_t depth, value_depth; /* head_dim of q and k; and of v and out, by default the same */
    int64_t causal_offset;
    int32_t causal; /* 1: query i sees no key after i + causal_offset */
    int32_t mask_kind, mask_dtype;
    int32_t dtype;
    int32_t tier;
    float scale;       /* usually 1 / sqrt(depth); it has no default */
    const char *force; /* as in SgbEngineOptions, for this call alone */
} SgbAttention;

/* Writes `out`, and `statistics` if they are given. A mask needs 16 bytes of workspace a row. */
SGB_API int32_t sgb_attention(const SgbEngine *engine, const SgbAttention *attention,
                              const SgbLaunch *launch);
SGB_API int32_t sgb_attention_plan(const SgbEngine *engine, const SgbAttention *attention, SgbPlan **plan);

/* Overwrites dq, dk and dv. It needs 32 more bytes of workspace for each query of each head. */
SGB_API int32_t sgb_attention_backward(const SgbEngine *engine, const SgbAttention *attention,
                                       const SgbLaunch *launch);
SGB_API int32_t sgb_attention_backward_plan(const SgbEngine *engine, const SgbAttention *attention,
                                            SgbPlan **plan);

#endif
