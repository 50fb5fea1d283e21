/* The fused layers of a decoding step (SGB_FAMILY_DECODING). They round wherever the separate calls would,
 * and so have their bits. They are made for up to 64 tokens. */
#ifndef SGEMM_BI_DECODING_H
#define SGEMM_BI_DECODING_H

#include "gated.h"
#include "rope.h"

#define SGB_FAMILY_DECODING 0x400000U
#define SGB_MAX_NORMALIZED 8192

/* An RMS norm, as in SgbRows. There is none without a weight. */
typedef struct SgbNorm {
    uint64_t weight;
    float epsilon;
    int32_t weight_dtype, normalized_dtype;
    int32_t reserved; /* must be 0 */
} SgbNorm;

/* out = x weight^T + bias. A layer with an n of 0 is left out. */
typedef struct SgbProjection {
    uint64_t out;    /* [rows, n] */
    uint64_t weight; /* [n, k] */
    uint64_t bias;   /* optional: [n] */
    int64_t n;
} SgbProjection;

/* Up to three linear layers on one input, on the tensor-core tier. All tensors are contiguous, start on 16
 * bytes, and have `dtype`, which is SGB_BF16 or SGB_F16. k and each n are multiples of 8. */
typedef struct SgbProject {
    uint64_t size;
    uint64_t x;   /* [rows, k] */
    SgbNorm norm; /* of x's rows, first. With one, k is at most SGB_MAX_NORMALIZED. */
    SgbProjection first, second, third;
    uint64_t residual; /* optional, like the first `out`: added to it last */
    int64_t rows, k;
    int32_t dtype;
    /* With 1, the first `out` gets activation(first) second. The second has no `out`, and there is no third.
     */
    int32_t gated, activation;
    /* With 1, you promise that the kernel before this one in the stream writes no weight or bias. They then
     * start to load while it runs. */
    int32_t settled;
    const char *force;
    uint64_t first_scales, second_scales, third_scales; /* these and `format` are for sgb_fp8_project() */
    int32_t format;
    int32_t reserved; /* must be 0 */
} SgbProject;

SGB_API int32_t sgb_project(const SgbEngine *engine, const SgbProject *call, const SgbLaunch *launch);
SGB_API int32_t sgb_project_plan(const SgbEngine *engine, const SgbProject *call, SgbPlan **plan);

/* Normalises each head of q and k, rotates them as sgb_rope does, and writes k and v to a paged cache. A
 * token whose place lies outside the cache, such as the slot -1, is not written. */
typedef struct SgbRopeAppend {
    uint64_t size;
    SgbHeads q_out, q;         /* [batch, heads, positions, head_dim] */
    SgbHeads k, v;             /* likewise with num_kv_heads */
    SgbHeads cos, sin;         /* [batch, 1, positions, rotary_dim] */
    SgbHeads k_cache, v_cache; /* [pages, num_kv_heads, page_size, head_dim] */
    SgbNorm q_norm, k_norm;
    /* One of these two places the tokens. */
    uint64_t slots;       /* int64 [batch, positions]: a page times page_size, plus a place in it */
    uint64_t key_lengths; /* int32 [batch]: the keys that each sequence has before these */
    /* With key_lengths, optional: int32 [batch, block_table_stride]. By default sequence i has page i alone.
     */
    uint64_t block_table;
    int64_t batch, heads, num_kv_heads, positions;
    int64_t head_dim;   /* at most 256 */
    int64_t rotary_dim; /* even; by default head_dim */
    int64_t pages, page_size, block_table_stride;
    int32_t dtype;    /* of all those tensors */
    int32_t reserved; /* must be 0 */
} SgbRopeAppend;

SGB_API int32_t sgb_rope_append(const SgbEngine *engine, const SgbRopeAppend *call, const SgbLaunch *launch);
SGB_API int32_t sgb_rope_append_plan(const SgbEngine *engine, const SgbRopeAppend *call, SgbPlan **plan);

/* Chooses each row's experts: the top_k of the softmax of its logits in f32, the likeliest first, and of
 * equals the earliest. All tensors are contiguous. */
typedef struct SgbRoute {
    uint64_t size;
    uint64_t weights; /* [rows, top_k]: their probabilities */
    uint64_t indices; /* int64 [rows, top_k] */
    uint64_t logits;  /* [rows, experts] */
    int64_t rows;
    int64_t experts, top_k; /* at most 512 and 16 */
    int32_t dtype, weights_dtype;
    int32_t normalize; /* with 1, a row's weights are divided by their sum */
    int32_t reserved;  /* must be 0 */
} SgbRoute;

SGB_API int32_t sgb_route(const SgbEngine *engine, const SgbRoute *call, const SgbLaunch *launch);
SGB_API int32_t sgb_route_plan(const SgbEngine *engine, const SgbRoute *call, SgbPlan **plan);

/* The weighted sum of each row's experts, which are gated MLPs on the tensor-core tier. All tensors are
 * contiguous. x and the experts' matrices start on 16 bytes, and k and n are multiples of 8. */
typedef struct SgbExperts {
    uint64_t size;
    uint64_t out, x;   /* [rows, k] */
    uint64_t indices;  /* int64 [rows, top_k]. One that names no expert has a result of zeros. */
    uint64_t weights;  /* [rows, top_k] */
    uint64_t gate_up;  /* [experts, 2, n, k]: the gate's weights, and then those of `up` */
    uint64_t down;     /* [experts, k, n] */
    uint64_t residual; /* optional, like `out`: added to it last */
    int64_t rows;      /* at most 64 */
    int64_t k, n;
    int64_t experts, top_k; /* at most 512 and 16 */
    int32_t dtype;          /* SGB_BF16 or SGB_F16, of all but `indices` and `weights` */
    int32_t weights_dtype, activation;
    int32_t reserved; /* must be 0 */
    const char *force;
    uint64_t gate_up_scales, down_scales; /* these and `format` are for sgb_fp8_experts() */
    int32_t format;
    int32_t reserved_too; /* must be 0 */
} SgbExperts;

SGB_API int32_t sgb_experts(const SgbEngine *engine, const SgbExperts *call, const SgbLaunch *launch);
SGB_API int32_t sgb_experts_plan(const SgbEngine *engine, const SgbExperts *call, SgbPlan **plan);

#endif
