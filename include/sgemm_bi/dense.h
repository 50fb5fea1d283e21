/* Dense GEMMs (SGB_FAMILY_DENSE). On a GPU a call enqueues and returns, and can be captured in a
 * CUDA graph. A call that is refused writes nothing. */
#ifndef SGEMM_BI_DENSE_H
#define SGEMM_BI_DENSE_H

#include "plan.h"

/* One GEMM of a linear layer with M rows, K inputs and N outputs. Matrices are row-major and
 * contiguous, and have the type `dtype` unless they are marked f32. */
typedef struct SgbGemm {
    uint64_t out;
    uint64_t a;
    uint64_t b;
    uint64_t bias; /* f32 [N] or 0; only the forward GEMM looks at it */
    int64_t m;
    int64_t k;
    int64_t n;
    int32_t dtype;
    int32_t reserved; /* must be 0 */
} SgbGemm;

/* out = Y[M,N], a = X[M,K], b = W[K,N]: Y = X W + bias. */
SGB_API int32_t sgb_forward(const SgbEngine *engine, const SgbGemm *gemm);
/* out = f32 dW[K,N], a = dY[M,N], b = X[M,K]: dW += X^T dY. */
SGB_API int32_t sgb_backward_dw(const SgbEngine *engine, const SgbGemm *gemm);
/* out = dX[M,K], a = dY[M,N], b = W[K,N]: dX = dY W^T. */
SGB_API int32_t sgb_backward_dx(const SgbEngine *engine, const SgbGemm *gemm);

/* The same on tensor cores, for bf16 and f16. */
SGB_API int32_t sgb_forward_tc(const SgbEngine *engine, const SgbGemm *gemm);
SGB_API int32_t sgb_backward_dw_tc(const SgbEngine *engine, const SgbGemm *gemm);
SGB_API int32_t sgb_backward_dx_tc(const SgbEngine *engine, const SgbGemm *gemm);

/* out = f32 db[N], a = dY[M,N]: db += the sum of dY's rows. b and k are ignored. */
SGB_API int32_t sgb_backward_db(const SgbEngine *engine, const SgbGemm *gemm);

/* Checks its arguments and succeeds: no call needs such scratch. */
SGB_API int32_t sgb_presize_upcast_scratch(const SgbEngine *engine, int64_t a_elems, int64_t b_elems,
                                           int64_t c_elems);

/* Rows in a segment of dW and db. */
#define SGB_GRADIENT_SEGMENT 4096

#define SGB_TRANSPOSE_A 0x1U /* A is stored as [k,m] */
#define SGB_TRANSPOSE_B 0x2U /* B is stored as [n,k] */
#define SGB_SCALED 0x4U      /* use alpha and beta; without it both are 1 */
/* Each chain goes on from C, an f32 matrix that is then not added. So a weight's gradient can be taken in
 * pieces of its rows, with the bits of one call, if all but the last piece are multiples of 16. It needs
 * SGB_TRANSPOSE_A and no other flag, one segment, and a k above 0. */
#define SGB_CONTINUED 0x8U

#define SGB_ADDEND_MATRIX 0 /* [m,n] */
#define SGB_ADDEND_ROW 1    /* [n], added to every row */
#define SGB_ADDEND_COLUMN 2 /* [m], added to every column */

/* out[m,n] = beta C + alpha A[m,k] B[k,n], for each matrix of a batch. Matrices are row-major.
 * Leading dimensions and strides count elements. */
typedef struct SgbProduct {
    uint64_t size;
    uint64_t out, a, b;
    uint64_t c;                                       /* optional; it may be `out` itself */
    int64_t m, n, k;                                  /* k is the length of the reduction */
    int64_t ldout, lda, ldb, ldc;                     /* by default the length of a stored row */
    int64_t batch;                                    /* by default 1 */
    int64_t out_stride, a_stride, b_stride, c_stride; /* between matrices; 0 repeats an input */
    int64_t segment;                                  /* a multiple of 64; by default all of k */
    int32_t dtype;                                    /* of A and B */
    int32_t out_dtype;                                /* must be f32 with more than one segment */
    int32_t c_dtype;                                  /* f32 or `dtype`; or `out_dtype` if C is `out` */
    int32_t c_shape;                                  /* SGB_ADDEND_ */
    int32_t tier;
    uint32_t flags;
    float alpha, beta;
    const char *force; /* as in SgbEngineOptions, for this call alone */
} SgbProduct;

SGB_API int32_t sgb_product(const SgbEngine *engine, const SgbProduct *product, const SgbLaunch *launch);

/* Planning reads no memory, but it checks the addresses, and their alignment decides the kernel. */
SGB_API int32_t sgb_product_plan(const SgbEngine *engine, const SgbProduct *product, SgbPlan **plan);

#define SGB_FORWARD 0
#define SGB_BACKWARD_DW 1
#define SGB_BACKWARD_DX 2

/* Fills in the general GEMM that one of the six calls runs, to plan it or to give it a stream.
 * Set product->size first. */
SGB_API int32_t sgb_layer_product(int32_t operation, int32_t tier, const SgbGemm *gemm, SgbProduct *product);

/* f32 db[n] += the sum of the m rows of dY[m,n]. */
typedef struct SgbBiasGradient {
    uint64_t size;
    uint64_t db, dy;
    int64_t m, n;
    int64_t lddy; /* by default n */
    int32_t dtype;
    int32_t reserved; /* must be 0 */
    const char *force;
} SgbBiasGradient;

SGB_API int32_t sgb_bias_gradient(const SgbEngine *engine, const SgbBiasGradient *gradient,
                                  const SgbLaunch *launch);
SGB_API int32_t sgb_bias_gradient_plan(const SgbEngine *engine, const SgbBiasGradient *gradient,
                                       SgbPlan **plan);

/* sgb_plan_run_on() for a dense plan, given only the addresses. For a bias gradient, out is db and b is dY.
 */
typedef struct SgbDenseAddresses {
    uint64_t out, a, b, c;
} SgbDenseAddresses;

SGB_API int32_t sgb_dense_plan_run(const SgbPlan *plan, const SgbDenseAddresses *addresses,
                                   const SgbLaunch *launch);

#endif
