/* Weights in 8, 4 or 1 bits (SGB_FAMILY_QUANTIZED, which loads SGB_FAMILY_DENSE too).
 * docs/ops/quantized.md gives the encodings. */
#ifndef SGEMM_BI_QUANTIZED_H
#define SGEMM_BI_QUANTIZED_H

#include "dense.h"

#define SGB_FORMAT_FP8 1        /* E4M3, with a scale for each row */
#define SGB_FORMAT_FP8_TENSOR 2 /* the same, with all scales equal */
#define SGB_FORMAT_FP4 3        /* E2M1, with a scale for each group of a row */
#define SGB_FORMAT_SIGN 4       /* rows from sgb_pack_signs(), with an optional scale for each */
#define SGB_FORMAT_FP8_BLOCK 5  /* E4M3, with a scale for each block of 128 x 128 */

/* Of the stored layout. Keep it with the codes and scales: later releases read every earlier one. */
#define SGB_QUANTIZED_VERSION 1

/* A row-major matrix of weights, [out, in] for a linear layer. */
typedef struct SgbQuantized {
    uint64_t codes, scales; /* scales are f32 */
    uint64_t codes_bytes, scales_bytes;
    int64_t rows, columns;
    int32_t format;
    int32_t group_size; /* for FP4: 64, or by default 128 */
    int32_t version;    /* by default 1 */
    int32_t reserved;   /* must be 0 */
} SgbQuantized;

/* Fills in the byte counts and the version from the shape, the format and the group size. */
SGB_API int32_t sgb_quantized_sizes(SgbQuantized *weights);

typedef struct SgbQuantization {
    uint64_t size;
    SgbQuantized weights;
    uint64_t values;  /* the same matrix in `dtype` */
    int64_t ldvalues; /* by default its columns */
    int32_t dtype;
    int32_t reserved; /* must be 0 */
} SgbQuantization;

/* Writes the codes and scales of FP8 or FP4 weights. */
SGB_API int32_t sgb_quantize(const SgbEngine *engine, const SgbQuantization *quantization,
                             const SgbLaunch *launch);
SGB_API int32_t sgb_quantize_plan(const SgbEngine *engine, const SgbQuantization *quantization,
                                  SgbPlan **plan);

/* Writes the values: each code times its scale, in f32, rounded to `dtype`. */
SGB_API int32_t sgb_dequantize(const SgbEngine *engine, const SgbQuantization *quantization,
                               const SgbLaunch *launch);
SGB_API int32_t sgb_dequantize_plan(const SgbEngine *engine, const SgbQuantization *quantization,
                                    SgbPlan **plan);

/* A contiguous matrix in host memory, which must have the shape of `weights`. */
typedef struct SgbHostQuantization {
    uint64_t size;
    SgbQuantized weights;
    const void *values;
    uint64_t values_bytes;
    int64_t rows, columns;
    int32_t dtype;
    int32_t reserved; /* must be 0 */
} SgbHostQuantization;

/* sgb_quantize() for a matrix that is streamed through the workspace, which must hold one row, or one row
 * of blocks. The plan asks for at most 32 MiB or that row. The call waits for the stream, and cannot be
 * captured. */
SGB_API int32_t sgb_quantize_from_host(const SgbEngine *engine, const SgbHostQuantization *quantization,
                                       const SgbLaunch *launch);
SGB_API int32_t sgb_quantize_from_host_plan(const SgbEngine *engine, const SgbHostQuantization *quantization,
                                            SgbPlan **plan);

/* For weights W[N,K], the tensor-core GEMM on their dequantised values, bit for bit:
 *   SGB_FORWARD       out[m,N] = a[m,K] W^T + bias
 *   SGB_BACKWARD_DX   out[m,K] = a[m,N] W + bias */
typedef struct SgbQuantizedProduct {
    uint64_t size;
    SgbQuantized weights;
    uint64_t out, a;
    uint64_t bias; /* optional; f32, one for each column of `out` */
    int64_t m;
    int64_t ldout, lda; /* by default the length of a row */
    int32_t operation;
    int32_t dtype; /* of a: bf16 or f16; or SGB_E4M3, taken as bf16, in the forward GEMM of sign weights */
    int32_t out_dtype;
    int32_t reserved;  /* must be 0 */
    const char *force; /* as in SgbEngineOptions; the variant "dequantize" goes through the workspace */
} SgbQuantizedProduct;

SGB_API int32_t sgb_quantized_product(const SgbEngine *engine, const SgbQuantizedProduct *product,
                                      const SgbLaunch *launch);
SGB_API int32_t sgb_quantized_product_plan(const SgbEngine *engine, const SgbQuantizedProduct *product,
                                           SgbPlan **plan);

#endif
