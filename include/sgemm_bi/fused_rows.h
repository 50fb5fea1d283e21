/* Row operations with their neighbours in a transformer's layer fused in (SGB_FAMILY_FUSED_ROWS). They round
 * wherever the separate calls would, and have the same bits. Arrays are contiguous, and those of bf16 or f16
 * rows start on 16 bytes. */
#ifndef SGEMM_BI_FUSED_ROWS_H
#define SGEMM_BI_FUSED_ROWS_H

#include "rows.h"

#define SGB_FAMILY_FUSED_ROWS 0x20000000U
#define SGB_MOST_NORM_GRADS 3

/* sum = x + addend, and out = rope(norm(sum)), on [rows, length]. */
typedef struct SgbFusedNorm {
    uint64_t size;
    uint64_t out, x;
    uint64_t addend, sum;  /* optional, together, and for the forward pass alone */
    uint64_t weight, bias; /* [length]. Only a layer norm has a bias, which is optional. */
    uint64_t mean, rstd;   /* f32 [rows]. Only a layer norm has a mean. */
    uint64_t cos, sin; /* optional [positions, length], for an RMS norm that adds nothing in either pass */
    /* For the backward pass alone. */
    uint64_t grads[SGB_MOST_NORM_GRADS]; /* of out, which are added in turn; the last ones may be 0 */
    uint64_t residual_grad;              /* optional: added to dx last */
    uint64_t dx;
    uint64_t dweight, dbias; /* optional, and overwritten */
    int64_t rows;
    int64_t length;           /* a multiple of 8 up to 8192; with tables, a power of two from 16 */
    int64_t heads, positions; /* with tables: row r has position r / heads % positions */
    int32_t operation;        /* SGB_ROW_RMS_NORM or SGB_ROW_LAYER_NORM */
    int32_t dtype;            /* SGB_BF16 or SGB_F16 */
    int32_t normalized_dtype; /* as in SgbRows: SGB_F32, or for an RMS norm `dtype` */
    float epsilon;
} SgbFusedNorm;

SGB_API int32_t sgb_fused_norm(const SgbEngine *engine, const SgbFusedNorm *norm, const SgbLaunch *launch);
SGB_API int32_t sgb_fused_norm_plan(const SgbEngine *engine, const SgbFusedNorm *norm, SgbPlan **plan);

/* x is what was normalised: the forward pass's `sum`, if it had one. With an `out` and no tables, it writes
 * the norm's result again, so that it need not be saved. dweight and dbias need workspace. */
SGB_API int32_t sgb_fused_norm_backward(const SgbEngine *engine, const SgbFusedNorm *norm,
                                        const SgbLaunch *launch);
SGB_API int32_t sgb_fused_norm_backward_plan(const SgbEngine *engine, const SgbFusedNorm *norm,
                                             SgbPlan **plan);

/* out[t] = the sum over i of results[places[t, i]] weights[t, i]: what a token's experts give it. */
typedef struct SgbMix {
    uint64_t size;
    uint64_t out;     /* [tokens, length] */
    uint64_t results; /* [tokens top_k, length] */
    uint64_t places;  /* int64 [tokens, top_k]: each row of `results` once. Any other counts as zeros. */
    uint64_t weights; /* [tokens, top_k]. Without them, a forward pass adds the rows in turn. */
    uint64_t grad, dresults, dweights; /* for the backward pass alone, which has no `out` */
    int64_t tokens;
    int64_t top_k;         /* from 1 to 16 */
    int64_t length;        /* a multiple of 8 up to 32768 */
    int32_t dtype;         /* SGB_BF16 or SGB_F16 */
    int32_t weights_dtype; /* `dtype` or SGB_F32. Products are rounded to it. */
} SgbMix;

SGB_API int32_t sgb_mix(const SgbEngine *engine, const SgbMix *mix, const SgbLaunch *launch);
SGB_API int32_t sgb_mix_plan(const SgbEngine *engine, const SgbMix *mix, SgbPlan **plan);

SGB_API int32_t sgb_mix_backward(const SgbEngine *engine, const SgbMix *mix, const SgbLaunch *launch);
SGB_API int32_t sgb_mix_backward_plan(const SgbEngine *engine, const SgbMix *mix, SgbPlan **plan);

#endif
