/* Scaled dot-product attention (SGB_FAMILY_ATTENTION).
 *
 * A query's output depends only on that query and on its sequence's keys, values, mask and options,
 * provided that masked keys and values are finite. A query with no unmasked key gives zeros. */
#ifndef SGEMM_BI_ATTENTION_H
#define SGEMM_BI_ATTENTION_H

#include "plan.h"

#define SGB_ATTENTION_MAX_DEPTH 512
#define SGB_ATTENTION_2_MAX_DEPTH 512 /* the same limit */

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
    /* f32 [batch, heads, queries, 2], which only a backward pass needs: for each query, the exponent M
     * by which its weights were scaled down, and their sum L. */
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

    int32_t contract; /* 0 or SGB_CONTRACT, which mean the same */
    /* A query's diagonal is key i + causal_offset. With 1 here, its sequence's keys less its queries are
     * added. */
    int32_t end_aligned;
    int64_t lookahead;     /* with `causal`: it sees this many keys after the diagonal too */
    int64_t window;        /* unless 0: it sees no key before the last `window` up to the diagonal */
    float softcap;         /* unless 0: a scaled score s becomes softcap tanh(s / softcap), before any bias */
    float dropout;         /* the probability of dropping a weight */
    uint64_t dropout_seed; /* the address of a uint64_t */
    uint64_t alibi_slopes; /* f32 [heads]: slope times the distance from the diagonal is taken from a score */
    int64_t alibi_stride;  /* to the next sequence's slopes; by default all share them */
    uint64_t sinks;        /* f32 [heads]: the score of a further key, which has no value */
    uint64_t lse;    /* out, f32 [batch, heads, queries]: the log-sum-exp, or infinity if it has no terms */
    uint64_t dsinks; /* out of the backward pass, like `lse`: each query's term of its sink's gradient */
    SgbHeads dmask;  /* out of the backward pass: f32 [batch, heads, queries, keys] */

    /* Packed sequences: int32 [batch + 1], the first row of each and the end of the last. Batch strides are
     * then unused, `queries` and `keys` are the most in any sequence, and `statistics`, `lse` and `dsinks`
     * are [heads, total_queries]. Rows outside every sequence are not written. */
    uint64_t cu_seqlens_q, cu_seqlens_k;
    int64_t total_queries, total_keys;

    /* A KV cache, for the forward pass. `keys` is a sequence's capacity. Each array is int32 [batch]. */
    uint64_t key_lengths;     /* how much of it is filled, before `new_keys` */
    uint64_t key_starts;      /* how many of those are left padding */
    uint64_t first_positions; /* the position of the first key after that, if earlier ones were dropped */
    /* int32 [batch, keys / page_size, rounded up]. k and v are then [pages, heads, page_size, head_dim], and
     * cu_seqlens_k gives only lengths. */
    uint64_t block_table;
    int64_t block_table_stride; /* by default its rows are adjacent */
    int64_t pages, page_size;
    SgbHeads new_k,
        new_v; /* [batch, key_heads, new_keys, head_dim], which are first written at key_lengths */
    int64_t new_keys;

    /* Lengths and pages that do not fit the tensors are clamped. With 1 here, the CPU refuses them instead,
     * and a GPU fails a device-side assertion. */
    int32_t checked;
    int32_t reserved; /* must be 0 */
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
