/* Householder QR of a batch of matrices (SGB_FAMILY_QR), in SGB_F32 or SGB_F64.
 *
 * Matrices are column-major. Leading dimensions, by default a column's length, and strides count elements. A
 * stride of 0 repeats an input, and a batch of 0 is empty. The packed form is that of LAPACK's geqrf, for K =
 * min(m, n) reflectors. Workspace is optional, and changes speed only. */
#ifndef SGEMM_BI_QR_H
#define SGEMM_BI_QR_H

#include "plan.h"

/* Replaces a[m,n] by its packed form, and writes tau[K]. */
typedef struct SgbQrFactor {
    uint64_t size;
    uint64_t a, tau;
    int64_t m, n, batch;
    int64_t lda;
    int64_t a_stride, tau_stride;
    int32_t dtype;
    int32_t reserved;  /* must be 0 */
    const char *force; /* as in SgbEngineOptions, for this call alone */
} SgbQrFactor;

SGB_API int32_t sgb_qr_factor(const SgbEngine *engine, const SgbQrFactor *factor, const SgbLaunch *launch);
SGB_API int32_t sgb_qr_factor_plan(const SgbEngine *engine, const SgbQrFactor *factor, SgbPlan **plan);

#define SGB_QR_TRANSPOSE 0x1U /* Q's transpose */
#define SGB_QR_RIGHT 0x2U     /* C Q, for a packed form of n rows; otherwise Q C, for one of m */

/* Multiplies c[m,n] in place by the Q of the first `reflectors` columns of a packed form. */
typedef struct SgbQrApply {
    uint64_t size;
    uint64_t c, a, tau;
    int64_t m, n, reflectors, batch;
    int64_t ldc, lda;
    int64_t c_stride, a_stride, tau_stride;
    int32_t dtype;
    uint32_t flags;
} SgbQrApply;

SGB_API int32_t sgb_qr_apply(const SgbEngine *engine, const SgbQrApply *apply, const SgbLaunch *launch);
SGB_API int32_t sgb_qr_apply_plan(const SgbEngine *engine, const SgbQrApply *apply, SgbPlan **plan);

/* From the packed form a[m,n], writes r[K,n], which is zero below its diagonal, and q[m,K] or q[m,m].
 * Either may be 0. */
typedef struct SgbQrMaterialize {
    uint64_t size;
    uint64_t q, r, a, tau;
    int64_t m, n, batch;
    int64_t ldq, ldr, lda;
    int64_t q_stride, r_stride, a_stride, tau_stride;
    int32_t dtype;
    int32_t full; /* 1 for q[m,m] */
} SgbQrMaterialize;

SGB_API int32_t sgb_qr_materialize(const SgbEngine *engine, const SgbQrMaterialize *materialize,
                                   const SgbLaunch *launch);
SGB_API int32_t sgb_qr_materialize_plan(const SgbEngine *engine, const SgbQrMaterialize *materialize,
                                        SgbPlan **plan);

#endif
