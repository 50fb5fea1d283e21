/* 1-bit operands and their GEMM (SGB_FAMILY_BINARY).
 *
 * A bit is a value's sign bit: 1 for -1 and 0 for +1. A row is uint32 words, most significant bit first. */
#ifndef SGEMM_BI_BINARY_H
#define SGEMM_BI_BINARY_H

#include "plan.h"

typedef struct SgbSigns {
    uint64_t size;
    uint64_t bits, values;
    int64_t rows, columns;
    int64_t ldbits, ldvalues; /* in words and in elements; by default the length of a row */
    int32_t dtype;            /* of the values */
    int32_t reserved;         /* must be 0 */
} SgbSigns;

/* Writes the bits, with zeros after each row's last column. */
SGB_API int32_t sgb_pack_signs(const SgbEngine *engine, const SgbSigns *signs, const SgbLaunch *launch);
SGB_API int32_t sgb_pack_signs_plan(const SgbEngine *engine, const SgbSigns *signs, SgbPlan **plan);

/* Writes the values, as +1 and -1. */
SGB_API int32_t sgb_unpack_signs(const SgbEngine *engine, const SgbSigns *signs, const SgbLaunch *launch);
SGB_API int32_t sgb_unpack_signs_plan(const SgbEngine *engine, const SgbSigns *signs, SgbPlan **plan);

#define SGB_BINARY_SIGN 0 /* k - 2 popc(x xor w), the product of the +1 and -1 values */
#define SGB_BINARY_AND 1  /* popc(x and w) */

/* out[m,n] from the rows of x[m,k] and w[n,k]. Bits after a row's first k are ignored. An int32 output is
 * exact. Any other is (f32(sum) row_scale) column_scale + 0 + bias, in f32, rounded once. */
typedef struct SgbBinaryProduct {
    uint64_t size;
    uint64_t out, x, w;
    uint64_t row_scales, column_scales, bias; /* optional: f32 [m], [n] and [n]; not with SGB_I32 */
    int64_t m, n, k;                          /* k is at most INT32_MAX */
    int64_t ldout, ldx, ldw;                  /* in elements and in words; by default the length of a row */
    int32_t mode;
    int32_t out_dtype; /* SGB_I32, SGB_F32, SGB_BF16 or SGB_F16 */
    const char *force; /* as in SgbEngineOptions, for this call alone */
} SgbBinaryProduct;

SGB_API int32_t sgb_binary_product(const SgbEngine *engine, const SgbBinaryProduct *product,
                                   const SgbLaunch *launch);
SGB_API int32_t sgb_binary_product_plan(const SgbEngine *engine, const SgbBinaryProduct *product,
                                        SgbPlan **plan);

#endif
