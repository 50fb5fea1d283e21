// The element-wise functions, which give the kernels, the CPU's loops and the cases. The host and the device
// both compile this file.
#ifndef SGB_KERNELS_ELEMENTWISE_TABLE_H
#define SGB_KERNELS_ELEMENTWISE_TABLE_H

#include "common/elementary.h"

// Both sides are computed, which lets a loop be vectorised.
SGB_INLINE float sgb_either(int first, float yes, float no) {
    return first ? yes : no;
}

// A GPU's division branches, so 1 / (1 + power) is a parabola refined by Newton's step and then a cubic one.
SGB_INLINE float sgb_sigmoid(float x) {
    const float power = sgb_exp(-fabsf(x)), sum = 1.0F + power;
    float inverse = fmaf(fmaf(power, 1.0F / 3, -5.0F / 6), power, 1.0F);
    inverse = fmaf(inverse, fmaf(-sum, inverse, 1.0F), inverse);
    const float rest = fmaf(-sum, inverse, 1.0F);
    return fmaf(inverse, fmaf(rest, rest, rest), inverse) * sgb_either(x < 0.0F, power, 1.0F);
}

SGB_INLINE float sgb_silu_slope(float x) {
    const float sigmoid = sgb_sigmoid(x);
    return sigmoid * fmaf(x, 1.0F - sigmoid, 1.0F);
}

// The polynomial is the tail's logarithm. It falls for ever.
SGB_INLINE float sgb_normal_cdf(float x) {
    float exponent;
    SGB_POLYNOMIAL(float, fmaf, exponent, fabsf(x), -0x1.aa53b0p-21F, 0x1.050c96p-16F, -0x1.4a44b0p-14F,
                   -0x1.8aea08p-12F, 0x1.e14522p-8F, -0x1.af6a22p-5F, -0x1.d62ef6p-2F, -0x1.26af14p+0F,
                   -1.0F);
    const float tail = sgb_exp2_in_range(sgb_at_least(exponent, -127.0F));
    return sgb_either(x < 0.0F, tail, 1.0F - tail);
}

SGB_INLINE float sgb_gelu_slope(float x) {
    const float density = sgb_exp2_in_range(sgb_at_least(x * x * -0x1.715476p-1F, -127.0F)) * 0x1.988454p-2F;
    return fmaf(x, density, sgb_normal_cdf(x));
}

// The tanh approximation's (1 + tanh(u)) / 2 is the sigmoid of 2 u, which keeps the digits of the left tail.
#define SGB_GELU_LINEAR 0x1.988454p0F
#define SGB_GELU_CUBIC 0x1.2444f2p-4F

SGB_INLINE float sgb_gelu_gate(float x) {
    return sgb_sigmoid(x * fmaf(x * x, SGB_GELU_CUBIC, SGB_GELU_LINEAR));
}

SGB_INLINE float sgb_gelu_tanh_slope(float x) {
    const float gate = sgb_gelu_gate(x);
    return fmaf(x * gate * (1.0F - gate), fmaf(x * x, 3.0F * SGB_GELU_CUBIC, SGB_GELU_LINEAR), gate);
}

SGB_INLINE float sgb_softplus(float x) {
    return (x < 0.0F ? 0.0F : x) + sgb_log1p(sgb_full_exp(-fabsf(x)));
}

// PyTorch's limits keep the loss and its slope finite at 0 and 1.
SGB_INLINE float sgb_binary_cross_entropy(float x, float target) {
    return fmaf(target - 1.0F, sgb_at_least(sgb_log1p(-x), -100.0F),
                -target * sgb_at_least((float)sgb_wide_log((double)x), -100.0F));
}

// IEEE 754's maximum: -0 is less than +0, and a NaN wins.
SGB_INLINE float sgb_larger(float a, float b) {
    const float tie = sgb_from_bits(sgb_to_bits(a) & sgb_to_bits(b));
    return sgb_either(a == b, tie, sgb_either((a > b) | (a != a), a, b));
}

// X(NAME, how many of the operands a, b and c it takes, its value), in the order of the public SGB_FUNCTION_
// numbers. p, q and r are the parameters.
#define SGB_FUNCTIONS(X)                                                                                     \
    X(ADD, 2, fmaf(p, b, a))                                                                                 \
    X(MUL, 2, (a * b * p))                                                                                   \
    X(DIV, 2, a / b)                                                                                         \
    X(ADDCMUL, 3, fmaf(p, (b * c), a))                                                                       \
    X(ADDCDIV, 3, fmaf(p, b / c, a))                                                                         \
    X(LERP, 3, sgb_either(fabsf(c) < 0.5F, fmaf(c, b - a, a), fmaf(c - 1.0F, b - a, b)))                     \
    X(CUBE, 1, (a * a * a))                                                                                  \
    X(SQRT, 1, sqrtf(a))                                                                                     \
    X(RSQRT, 1, 1.0F / sqrtf(a))                                                                             \
    X(POW, 2, sgb_pow(a, b))                                                                                 \
    X(EXP, 1, sgb_full_exp(a))                                                                               \
    X(EXPM1, 1, sgb_expm1(a))                                                                                \
    X(LOG, 1, (float)sgb_wide_log((double)a))                                                                \
    X(LOG2, 1, (float)(sgb_wide_log((double)a) * (1.0 / SGB_LN2)))                                           \
    X(LOG10, 1, (float)(sgb_wide_log((double)a) * 0x1.bcb7b1526e50ep-2))                                     \
    X(LOG1P, 1, sgb_log1p(a))                                                                                \
    X(SIN, 1, sgb_sin(a))                                                                                    \
    X(COS, 1, (float)sgb_wide_sine(sgb_angle_of(a), 1.0))                                                    \
    X(TAN, 1, sgb_tan(a))                                                                                    \
    X(ERF, 1, sgb_erf(a))                                                                                    \
    X(ERFINV, 1, sgb_erfinv(a))                                                                              \
    X(TANH, 1, sgb_full_tanh(a))                                                                             \
    X(TANH_BACKWARD, 2, (a * fmaf(-b, b, 1.0F)))                                                             \
    X(SIGMOID, 1, sgb_sigmoid(a))                                                                            \
    X(SIGMOID_BACKWARD, 2, (a * (1.0F - b) * b))                                                             \
    X(SILU, 1, (a * sgb_sigmoid(a)))                                                                         \
    X(SILU_BACKWARD, 2, (a * sgb_silu_slope(b)))                                                             \
    X(GELU, 1, (a * sgb_normal_cdf(a)))                                                                      \
    X(GELU_BACKWARD, 2, (a * sgb_gelu_slope(b)))                                                             \
    X(GELU_TANH, 1, (a * sgb_gelu_gate(a)))                                                                  \
    X(GELU_TANH_BACKWARD, 2, (a * sgb_gelu_tanh_slope(b)))                                                   \
    X(SOFTPLUS, 1, sgb_either((a * p) > q, a, sgb_softplus(a * p) / p))                                      \
    X(SOFTPLUS_BACKWARD, 2, (a * sgb_either((b * p) > q, 1.0F, sgb_sigmoid(b * p))))                         \
    X(ELU, 1, sgb_either(a > 0.0F, (a * q), (p * q * sgb_expm1(a * r))))                                     \
    X(ELU_BACKWARD, 2, (a * sgb_either(b > 0.0F, q, (p * q * r * sgb_full_exp(b * r)))))                     \
    X(BCE, 2, sgb_binary_cross_entropy(a, b))                                                                \
    X(BCE_BACKWARD, 3, (a * (b - c) / sgb_at_least((1.0F - b) * b, 1e-12F)))                                 \
    X(CLAMP, 3, -sgb_larger(-sgb_larger(a, b), -c))

#define SGB_NUMBER_FUNCTION(NAME, operands, value) SGB_F_##NAME,
enum { SGB_FUNCTIONS(SGB_NUMBER_FUNCTION) SGB_FUNCTION_COUNT };

#define SGB_DEFINE_FUNCTION(NAME, operands, value)                                                           \
    SGB_INLINE float sgb_function_##NAME(float a, float b, float c, float p, float q, float r) {             \
        (void)b, (void)c, (void)p, (void)q, (void)r;                                                         \
        return value;                                                                                        \
    }
SGB_FUNCTIONS(SGB_DEFINE_FUNCTION)

#endif
