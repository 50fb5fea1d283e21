/* Element-wise functions (SGB_FAMILY_ELEMENTWISE). Each widens its operands to f32, and rounds
 * its result once. The bits are the same on every GPU and on the CPU. */
#ifndef SGEMM_BI_ELEMENTWISE_H
#define SGEMM_BI_ELEMENTWISE_H

#include "plan.h"

#define SGB_FAMILY_ELEMENTWISE 0x80U
#define SGB_MAX_RANK 8

/* Of a, unless noted. For a _BACKWARD, a is the result's gradient and b the input. */
#define SGB_FUNCTION_ADD 0     /* a + p b */
#define SGB_FUNCTION_MUL 1     /* a b p */
#define SGB_FUNCTION_DIV 2     /* a / b */
#define SGB_FUNCTION_ADDCMUL 3 /* a + p b c */
#define SGB_FUNCTION_ADDCDIV 4 /* a + p b / c */
#define SGB_FUNCTION_LERP 5    /* a + c (b - a) */
#define SGB_FUNCTION_CUBE 6
#define SGB_FUNCTION_SQRT 7
#define SGB_FUNCTION_RSQRT 8
#define SGB_FUNCTION_POW 9 /* a to the power b */
#define SGB_FUNCTION_EXP 10
#define SGB_FUNCTION_EXPM1 11
#define SGB_FUNCTION_LOG 12
#define SGB_FUNCTION_LOG2 13
#define SGB_FUNCTION_LOG10 14
#define SGB_FUNCTION_LOG1P 15
#define SGB_FUNCTION_SIN 16
#define SGB_FUNCTION_COS 17
#define SGB_FUNCTION_TAN 18
#define SGB_FUNCTION_ERF 19
#define SGB_FUNCTION_ERFINV 20
#define SGB_FUNCTION_TANH 21
#define SGB_FUNCTION_TANH_BACKWARD 22 /* b is the result */
#define SGB_FUNCTION_SIGMOID 23
#define SGB_FUNCTION_SIGMOID_BACKWARD 24 /* likewise */
#define SGB_FUNCTION_SILU 25
#define SGB_FUNCTION_SILU_BACKWARD 26
#define SGB_FUNCTION_GELU 27
#define SGB_FUNCTION_GELU_BACKWARD 28
#define SGB_FUNCTION_GELU_TANH 29
#define SGB_FUNCTION_GELU_TANH_BACKWARD 30
#define SGB_FUNCTION_SOFTPLUS 31 /* p is beta, and q the threshold */
#define SGB_FUNCTION_SOFTPLUS_BACKWARD 32
#define SGB_FUNCTION_ELU 33 /* p is alpha, q scales the result, and r the input */
#define SGB_FUNCTION_ELU_BACKWARD 34
#define SGB_FUNCTION_BCE 35          /* binary cross-entropy of the probability a and the target b */
#define SGB_FUNCTION_BCE_BACKWARD 36 /* b is the probability, and c the target */
#define SGB_FUNCTION_CLAMP 37        /* min(max(a, b), c), where -0 is less than +0 and a NaN wins */

typedef struct SgbOperand {
    uint64_t base;                 /* 0 for the number `value` */
    int64_t strides[SGB_MAX_RANK]; /* in elements; 0 broadcasts */
    int32_t dtype;                 /* an input may also be SGB_BOOL */
    float value;
} SgbOperand;

/* `out` may be an input, with the same strides and type. Otherwise it must lie outside their spans. */
typedef struct SgbElementwise {
    uint64_t size;
    SgbOperand out, a, b, c;
    int64_t sizes[SGB_MAX_RANK];
    int32_t rank, function;
    float p, q, r;
    int32_t reserved;  /* must be 0 */
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbElementwise;

SGB_API int32_t sgb_elementwise(const SgbEngine *engine, const SgbElementwise *call, const SgbLaunch *launch);
SGB_API int32_t sgb_elementwise_plan(const SgbEngine *engine, const SgbElementwise *call, SgbPlan **plan);

#endif
