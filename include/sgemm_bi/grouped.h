/* GEMMs for mixture-of-experts layers (SGB_FAMILY_GROUPED). Each group has the dense GEMM's bits. */
#ifndef SGEMM_BI_GROUPED_H
#define SGEMM_BI_GROUPED_H

#include "dense.h"

/* A layer of M rows, K inputs and N outputs, with one matrix of weights for each group of rows:
 *   SGB_FORWARD       out = Y[M,N],          a = X[M,K],  b = W[groups,K,N]
 *   SGB_BACKWARD_DX   out = dX[M,K],         a = dY[M,N], b = W[groups,K,N]
 *   SGB_BACKWARD_DW   out = dW[groups,K,N],  a = dY[M,N], b = X[M,K]
 * Matrices are row-major, and `out` is overwritten. Rows after the last group give zeros, and an empty
 * group's dW is zero. */
typedef struct SgbGroupedProduct {
    uint64_t size;
    uint64_t out, a, b;
    /* int32 [groups], in the engine's memory: the row at which each group ends. One below an earlier one
     * counts as that, and one past M as M. */
    uint64_t offsets;
    int64_t m, k, n, groups;
    int64_t ldout, lda, ldb; /* by default the length of a stored row */
    int64_t group_stride;    /* of W or dW; by default one follows another */
    /* Of dW, from each group's first row: a multiple of 64, which needs f32. By default all. */
    int64_t segment;
    int32_t operation;
    int32_t dtype, out_dtype;
    int32_t tier;
    int32_t transposed; /* 1: W or dW is stored as [groups,N,K] */
    int32_t reserved;   /* must be 0 */
    const char *force;  /* as in SgbEngineOptions, for this call alone */
} SgbGroupedProduct;

SGB_API int32_t sgb_grouped_product(const SgbEngine *engine, const SgbGroupedProduct *product,
                                    const SgbLaunch *launch);
SGB_API int32_t sgb_grouped_product_plan(const SgbEngine *engine, const SgbGroupedProduct *product,
                                         SgbPlan **plan);

#endif
