/* Products of FP8 activations and FP8 weights (SGB_FAMILY_FP8). docs/ops/fp8.md gives the order.
 *
 * Weights are contiguous matrices of E4M3 codes, [n, k] each, which sgb_quantize() writes. The f32 scales of
 * each matrix follow those of the one before it:
 *   SGB_FORMAT_FP8_BLOCK    [ceil(n / 128), ceil(k / 128)]
 *   SGB_FORMAT_FP8          [n]
 *   SGB_FORMAT_FP8_TENSOR   one */
#ifndef SGEMM_BI_FP8_H
#define SGEMM_BI_FP8_H

#include "decoding.h"
#include "quantized.h"

#define SGB_FAMILY_FP8 0x10000000U

/* Quantises activations, with a scale for each block of 128 in a row. They are x itself, or its RMS norm, or
 * its gate, rounded to `dtype` as sgb_rows() or sgb_gated() would round them. */
typedef struct SgbFp8Encoding {
    uint64_t size;
    uint64_t codes;  /* [rows, k rounded up to 16], with zeros after k; it starts on 16 bytes */
    uint64_t scales; /* f32 [ceil(k / 128), rows] */
    uint64_t x;      /* [rows, k] */
    uint64_t up;     /* with `gated`, optional: laid out like x */
    uint64_t values; /* with a norm or a gate, optional: its results, [rows, k] and contiguous */
    uint64_t rstd;   /* with a norm, optional: f32 [rows], for its backward pass */
    /* With one, x is contiguous, k is a multiple of 8 up to SGB_MAX_NORMALIZED, and x, `values` and the
     * weight start on 16 bytes. */
    SgbNorm norm;
    int64_t rows, k;
    int64_t ldx;               /* by default k */
    int32_t dtype;             /* SGB_BF16 or SGB_F16 */
    int32_t gated, activation; /* with 1, it quantises activation(x) up */
    int32_t reserved;          /* must be 0 */
} SgbFp8Encoding;

SGB_API int32_t sgb_fp8_encode(const SgbEngine *engine, const SgbFp8Encoding *call, const SgbLaunch *launch);
SGB_API int32_t sgb_fp8_encode_plan(const SgbEngine *engine, const SgbFp8Encoding *call, SgbPlan **plan);

/* out = a weights^T + bias. The weights are `parts` matrices, whose results lie side by side. With `offsets`,
 * each group of rows has as many of its own, and rows after the last group give zeros. */
typedef struct SgbFp8Product {
    uint64_t size;
    uint64_t out; /* [m, parts n] */
    /* [m, k] in SGB_BF16 or SGB_F16, which is quantised into the workspace. With SGB_E4M3, these two are the
     * codes and scales from sgb_fp8_encode(). */
    uint64_t a, a_scales;
    uint64_t weights, weight_scales; /* [groups, parts, n, k] */
    uint64_t bias;                   /* optional: [groups, parts, n] */
    uint64_t offsets;                /* optional: int32 [groups], as in SgbGroupedProduct */
    int64_t m, k, n;
    int64_t groups;     /* 0 without `offsets`, which stands for one */
    int64_t parts;      /* by default 1 */
    int64_t ldout, lda; /* by default the length of a row; lda is 0 with SGB_E4M3 */
    int32_t dtype, out_dtype, bias_dtype;
    int32_t format;
    const char *force;
} SgbFp8Product;

SGB_API int32_t sgb_fp8_product(const SgbEngine *engine, const SgbFp8Product *call, const SgbLaunch *launch);
SGB_API int32_t sgb_fp8_product_plan(const SgbEngine *engine, const SgbFp8Product *call, SgbPlan **plan);

/* sgb_project() and sgb_experts() with sgb_fp8_product() for each layer. The weights are codes, with the
 * descriptor's `format` and scales, and the rows of their matrices are multiples of 16 long. */
SGB_API int32_t sgb_fp8_project(const SgbEngine *engine, const SgbProject *call, const SgbLaunch *launch);
SGB_API int32_t sgb_fp8_project_plan(const SgbEngine *engine, const SgbProject *call, SgbPlan **plan);
SGB_API int32_t sgb_fp8_experts(const SgbEngine *engine, const SgbExperts *call, const SgbLaunch *launch);
SGB_API int32_t sgb_fp8_experts_plan(const SgbEngine *engine, const SgbExperts *call, SgbPlan **plan);

#endif
