// The element-wise functions in f64, which give the kernel, the CPU's loops and the cases. The host and the
// device both compile this file.
#ifndef SGB_KERNELS_WIDE_TABLE_H
#define SGB_KERNELS_WIDE_TABLE_H

#include "wide/gammas.h"

// It is exact, and so the same everywhere. A rounded quotient that is too large gives a negative rest.
SGB_INLINE double sgb_fmod(double a, double b) {
    const double x = fabs(a), y = fabs(b), quotient = rint(x / y), rest = fma(-quotient, y, x);
    if (!(quotient < 0x1p50 && y < SGB_WIDE_INFINITY))
        return fmod(a, b); // which is slow on a CPU
    return copysign(rest < 0.0 ? fma(1.0 - quotient, y, x) : rest, a);
}

// Python's remainder and floor division.
SGB_INLINE double sgb_remainder(double a, double b) {
    const double rest = sgb_fmod(a, b);
    return rest != 0.0 && (rest < 0.0) != (b < 0.0) ? rest + b : rest;
}

SGB_INLINE double sgb_floor_divide(double a, double b) {
    const double rest = sgb_fmod(a, b);
    const double quotient = rint((a - rest) / b) - (rest != 0.0 && (rest < 0.0) != (b < 0.0) ? 1.0 : 0.0);
    return b == 0.0 ? a / b : quotient == 0.0 ? copysign(0.0, a / b) : quotient;
}

// X(NAME, how many of the operands a, b and c it takes, its value), in the order of the public SGB_WIDE_
// numbers.
#define SGB_WIDE_FUNCTIONS(X)                                                                                \
    X(FMA, 3, fma(a, b, c))                                                                                  \
    X(EXP, 1, sgb_exp64(a))                                                                                  \
    X(EXPM1, 1, sgb_expm1_64(a))                                                                             \
    X(LOG, 1, sgb_log64(a))                                                                                  \
    X(LOG2, 1, sgb_scaled_log(a, 0x1.71547652b82fep+0, 0x1.777d0ffda0d24p-56))                               \
    X(LOG10, 1, sgb_scaled_log(a, 0x1.bcb7b1526e50ep-2, 0x1.95355baaafad3p-57))                              \
    X(LOG1P, 1, sgb_log1p_64(a))                                                                             \
    X(POW, 2, sgb_pow64(a, b))                                                                               \
    X(LOGADDEXP, 2, sgb_logaddexp(a, b))                                                                     \
    X(SIGMOID, 1, sgb_sigmoid64(a))                                                                          \
    X(LOGIT, 1, sgb_log64(a / (1.0 - a)))                                                                    \
    X(SINH, 1, sgb_hyperbolic(a, -1.0))                                                                      \
    X(COSH, 1, sgb_hyperbolic(a, 1.0))                                                                       \
    X(TANH, 1, sgb_tanh64(a))                                                                                \
    X(ASINH, 1, sgb_asinh(a))                                                                                \
    X(ACOSH, 1, sgb_acosh(a))                                                                                \
    X(ATANH, 1, sgb_atanh(a))                                                                                \
    X(SIN, 1, sgb_on_circle(a).sine)                                                                         \
    X(COS, 1, sgb_on_circle(a).cosine)                                                                       \
    X(TAN, 1, sgb_tan64(a))                                                                                  \
    X(ASIN, 1, sgb_atan2(a, sgb_other_side(a)))                                                              \
    X(ACOS, 1, sgb_atan2(sgb_other_side(a), a))                                                              \
    X(ATAN2, 2, sgb_atan2(a, b))                                                                             \
    X(HYPOT, 2, sgb_hypot(a, b))                                                                             \
    X(LGAMMA, 1, sgb_lgamma(a))                                                                              \
    X(DIGAMMA, 1, sgb_digamma(a))                                                                            \
    X(TRIGAMMA, 1, sgb_trigamma(a))                                                                          \
    X(FMOD, 2, sgb_fmod(a, b))                                                                               \
    X(REMAINDER, 2, sgb_remainder(a, b))                                                                     \
    X(FLOOR_DIVIDE, 2, sgb_floor_divide(a, b))                                                               \
    X(SQRT, 1, sqrt(a))

#define SGB_NUMBER_WIDE_FUNCTION(NAME, operands, value) SGB_W_##NAME,
enum { SGB_WIDE_FUNCTIONS(SGB_NUMBER_WIDE_FUNCTION) SGB_WIDE_COUNT };

#define SGB_DEFINE_WIDE_FUNCTION(NAME, operands, value)                                                      \
    SGB_INLINE double sgb_wide_##NAME(double a, double b, double c) {                                        \
        (void)b, (void)c;                                                                                    \
        return value;                                                                                        \
    }
SGB_WIDE_FUNCTIONS(SGB_DEFINE_WIDE_FUNCTION)

#endif
