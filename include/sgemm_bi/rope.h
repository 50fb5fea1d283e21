/* Rotary position embeddings (SGB_FAMILY_ROPE). */
#ifndef SGEMM_BI_ROPE_H
#define SGEMM_BI_ROPE_H

#include "attention.h"

#define SGB_FAMILY_ROPE 0x4000U

/* Bits of `style`. */
#define SGB_ROPE_INTERLEAVED 0x1U /* elements 2i and 2i + 1 are a pair, in the place of i and i + h */
#define SGB_ROPE_PAIR_TABLES 0x2U /* with that, pair i has cos[i] and sin[i], and the rest is unused */
#define SGB_ROPE_UNROUNDED 0x4U   /* products stay in f32 */

/* With h = rotary_dim / 2, for each i below h, and with each product rounded to `out_dtype`:
 *   out[i]     = x[i] cos[i] - x[i + h] sin[i]
 *   out[i + h] = x[i + h] cos[i + h] + x[i] sin[i + h]
 * The rest of a head is copied. */
typedef struct SgbRope {
    uint64_t size;
    SgbHeads q_out, q; /* [batch, heads, positions, head_dim] */
    SgbHeads k_out, k; /* likewise with num_kv_heads, which may be 0 */
    SgbHeads cos, sin; /* [batch, 1, positions, rotary_dim] */
    int64_t batch, heads, num_kv_heads, positions, head_dim;
    int64_t rotary_dim; /* even; by default head_dim */
    int32_t dtype, out_dtype, table_dtype;
    uint32_t style; /* SGB_ROPE_ bits */
} SgbRope;

SGB_API int32_t sgb_rope(const SgbEngine *engine, const SgbRope *rope, const SgbLaunch *launch);
SGB_API int32_t sgb_rope_plan(const SgbEngine *engine, const SgbRope *rope, SgbPlan **plan);

/* Takes the results' gradients as q and k, and writes those of the inputs. */
SGB_API int32_t sgb_rope_backward(const SgbEngine *engine, const SgbRope *rope, const SgbLaunch *launch);
SGB_API int32_t sgb_rope_backward_plan(const SgbEngine *engine, const SgbRope *rope, SgbPlan **plan);

#endif
