/* Linear systems in f64 (SGB_FAMILY_SOLVE): the GEMM, Cholesky and LU factors, and triangular solves. Every
 * sum is one ascending chain of fused multiply-adds. The bits are the same on every GPU and on the CPU. */
#ifndef SGEMM_BI_SOLVE_H
#define SGEMM_BI_SOLVE_H

#include "plan.h"

#define SGB_FAMILY_SOLVE 0x100000U

/* A batch of f64 matrices. Strides count elements, and 0 repeats. */
typedef struct SgbDoubles {
    uint64_t base;
    int64_t batch_stride, row_stride, column_stride;
} SgbDoubles;

typedef struct SgbWideProduct {
    uint64_t size;
    uint64_t out;    /* [batch, m, n], contiguous */
    SgbDoubles a, b; /* [batch, m, k] and [batch, k, n] */
    int64_t batch, m, k, n;
} SgbWideProduct;

SGB_API int32_t sgb_wide_product(const SgbEngine *engine, const SgbWideProduct *call,
                                 const SgbLaunch *launch);
SGB_API int32_t sgb_wide_product_plan(const SgbEngine *engine, const SgbWideProduct *call, SgbPlan **plan);

/* With `pivots` it is LAPACK's getrf. Without, it is potrf on the lower triangle of a square matrix, which
 * leaves no meaning in the upper one. */
typedef struct SgbFactor {
    uint64_t size;
    uint64_t a;      /* [batch, m, n], contiguous by columns; the factors take its place */
    uint64_t pivots; /* out, int32 [batch, min(m, n)]: row i changed places with this one, counted from 1 */
    uint64_t info;   /* out, int32 [batch]: the first column without a usable pivot, counted from 1; or 0 */
    int64_t batch, m, n;
} SgbFactor;

SGB_API int32_t sgb_factor(const SgbEngine *engine, const SgbFactor *call, const SgbLaunch *launch);
SGB_API int32_t sgb_factor_plan(const SgbEngine *engine, const SgbFactor *call, SgbPlan **plan);

/* Solves a x = b for a triangular a, whose other triangle is not read. */
typedef struct SgbTriangular {
    uint64_t size;
    uint64_t b;   /* [batch, m, n], contiguous; x takes its place */
    SgbDoubles a; /* [batch, m, m] */
    int64_t batch, m, n;
    int32_t upper; /* 0 for a lower triangle */
    int32_t unit;  /* with 1, the diagonal counts as ones */
} SgbTriangular;

SGB_API int32_t sgb_solve_triangular(const SgbEngine *engine, const SgbTriangular *call,
                                     const SgbLaunch *launch);
SGB_API int32_t sgb_solve_triangular_plan(const SgbEngine *engine, const SgbTriangular *call, SgbPlan **plan);

#endif
