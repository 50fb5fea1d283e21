/* Functions, sums and products that are computed in f64 (SGB_FAMILY_WIDE). Their tensors may be f64, f32,
 * bf16 or f16. The bits are the same on every GPU and on the CPU. */
#ifndef SGEMM_BI_WIDE_H
#define SGEMM_BI_WIDE_H

#include "plan.h"

#define SGB_FAMILY_WIDE 0x40000U

/* Of a, unless noted. */
#define SGB_WIDE_FMA 0 /* a b + c */
#define SGB_WIDE_EXP 1
#define SGB_WIDE_EXPM1 2
#define SGB_WIDE_LOG 3
#define SGB_WIDE_LOG2 4
#define SGB_WIDE_LOG10 5
#define SGB_WIDE_LOG1P 6
#define SGB_WIDE_POW 7       /* a to the power b */
#define SGB_WIDE_LOGADDEXP 8 /* of a and b */
#define SGB_WIDE_SIGMOID 9
#define SGB_WIDE_LOGIT 10
#define SGB_WIDE_SINH 11
#define SGB_WIDE_COSH 12
#define SGB_WIDE_TANH 13
#define SGB_WIDE_ASINH 14
#define SGB_WIDE_ACOSH 15
#define SGB_WIDE_ATANH 16
#define SGB_WIDE_SIN 17
#define SGB_WIDE_COS 18
#define SGB_WIDE_TAN 19
#define SGB_WIDE_ASIN 20
#define SGB_WIDE_ACOS 21
#define SGB_WIDE_ATAN2 22 /* the angle of the point (b, a) */
#define SGB_WIDE_HYPOT 23 /* of a and b */
#define SGB_WIDE_LGAMMA 24
#define SGB_WIDE_DIGAMMA 25
#define SGB_WIDE_TRIGAMMA 26
#define SGB_WIDE_FMOD 27         /* of a by b, with a's sign */
#define SGB_WIDE_REMAINDER 28    /* with b's sign */
#define SGB_WIDE_FLOOR_DIVIDE 29 /* a / b, rounded down */
#define SGB_WIDE_SQRT 30

typedef struct SgbWideOperand {
    uint64_t base; /* [count], or 0 for the number `value` */
    double value;
    int32_t dtype;
    int32_t repeats; /* 1 if `base` has one element, which serves for all */
} SgbWideOperand;

typedef struct SgbWideMap {
    uint64_t size;
    uint64_t out; /* [count] */
    SgbWideOperand a, b, c;
    int64_t count;
    int32_t function, out_dtype;
} SgbWideMap;

SGB_API int32_t sgb_wide_map(const SgbEngine *engine, const SgbWideMap *call, const SgbLaunch *launch);
SGB_API int32_t sgb_wide_map_plan(const SgbEngine *engine, const SgbWideMap *call, SgbPlan **plan);

/* Of complex numbers, which each have their real part and then their imaginary one. */
typedef struct SgbComplexProduct {
    uint64_t size;
    uint64_t out, a, b; /* [count, 2] */
    int64_t count;
    int32_t dtype;    /* of a part */
    int32_t reserved; /* must be 0 */
} SgbComplexProduct;

SGB_API int32_t sgb_complex_product(const SgbEngine *engine, const SgbComplexProduct *call,
                                    const SgbLaunch *launch);
SGB_API int32_t sgb_complex_product_plan(const SgbEngine *engine, const SgbComplexProduct *call,
                                         SgbPlan **plan);

/* Along the length of a contiguous x[rows, length, inner], to out[rows, inner]. */
typedef struct SgbWideFold {
    uint64_t size;
    uint64_t out, x;
    int64_t rows, length;
    int64_t inner; /* by default 1 */
    int32_t dtype, out_dtype;
    int32_t multiplies; /* 0 for sums, and 1 for products */
    int32_t running;    /* with 1, `out` is like x, and has the result up to each element */
} SgbWideFold;

SGB_API int32_t sgb_wide_fold(const SgbEngine *engine, const SgbWideFold *call, const SgbLaunch *launch);
SGB_API int32_t sgb_wide_fold_plan(const SgbEngine *engine, const SgbWideFold *call, SgbPlan **plan);

#endif
