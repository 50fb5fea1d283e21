// Elementary functions for every f32, each within 2 ulp. They use IEEE 754's basic operations alone, and no
// branch or table, so that a CPU can vectorise them. The host and the device both compile this file.
//
// Those that a training step spends little time in are computed in f64.
#ifndef SGB_KERNELS_COMMON_ELEMENTARY_H
#define SGB_KERNELS_COMMON_ELEMENTARY_H

#include "common/functions.h"

#define SGB_NAN sgb_from_bits(0x7FFFFFFFU)
#define SGB_LN2 0x1.62e42fefa39efp-1
#define SGB_PI 0x1.921fb54442d18p1

typedef union {
    double value;
    uint64_t bits;
} SgbDouble;

// Horner's rule, from the highest power.
#define SGB_POLYNOMIAL(Type, fused, result, x, ...)                                                          \
    do {                                                                                                     \
        const Type factors[] = {__VA_ARGS__};                                                                \
        (result) = factors[0];                                                                               \
        SGB_UNROLL                                                                                           \
        for (unsigned term = 1; term < sizeof factors / sizeof(Type); term++)                                \
            (result) = fused(result, x, factors[term]);                                                      \
    } while (0)

// ---- In f32

// Unlike sgb_exp(), up to overflow and down to the subnormals, which take the power of two in two halves.
SGB_INLINE float sgb_full_exp(float x) {
    const float log2e = 0x1.715476p0F, log2e_rest = 0x1.4ae0cp-26F, carrier = 0x1.8p23F + 254;
    x = x < -104.0F ? -104.0F : x;
    x = x > 89.0F ? 89.0F : x;
    const float n = fmaf(x, log2e, carrier), f = fmaf(x, log2e_rest, fmaf(x, log2e, carrier - n));
    const uint32_t both = sgb_to_bits(n), half = both >> 1;
    return sgb_exp2_of_fraction(f) * sgb_from_bits(half << 23) * sgb_from_bits((both - half) << 23);
}

SGB_INLINE float sgb_full_tanh(float x) {
    const float size = fabsf(x) > 10.0F ? 10.0F : fabsf(x), square = x * x;
    float series;
    SGB_POLYNOMIAL(float, fmaf, series, square, -0x1.8f8dcap-8F, 0x1.580488p-6F, -0x1.b9258ap-5F,
                   0x1.110e1cp-3F, -0x1.555552p-2F);
    const float quotient = fmaf(-2.0F, sgb_reciprocal(sgb_exp(2.0F * size) + 1.0F), 1.0F);
    return copysignf(size < 0.625F ? fmaf(size * square, series, size) : quotient, x);
}

// Away from 0, the polynomial is the logarithm of 1 - erf(x).
SGB_INLINE float sgb_erf(float x) {
    const float size = fabsf(x) > 4.0F ? 4.0F : fabsf(x), square = x * x, past = size - 1.0F;
    float near, far;
    SGB_POLYNOMIAL(float, fmaf, near, square, 0x1.604feep-14F, -0x1.ab4c20p-11F, 0x1.54e64ap-8F,
                   -0x1.b811b6p-6F, 0x1.ce2e2ep-4F, -0x1.812744p-2F, 0x1.06eba8p-3F);
    SGB_POLYNOMIAL(float, fmaf, far, past, 0x1.b93140p-20F, -0x1.151200p-15F, 0x1.501668p-12F,
                   -0x1.0d5402p-9F, 0x1.4a3d5ep-7F, -0x1.54961ap-5F, -0x1.afab7cp-1F, -0x1.51c9b0p+1F,
                   -0x1.d97fc0p+0F);
    return copysignf(size < 0.92F ? fmaf(size, near, size) : 1.0F - sgb_exp(far), x);
}

// ---- In f64, for arguments that are not subnormal there

// With x = 2^e m and z = (m - 1) / (m + 1), log(m) is 2 atanh(z).
SGB_INLINE double sgb_wide_log(double x) {
    const uint64_t one = 0x3FF0000000000000ULL, root_half = 0x3FE6A09E667F3BCDULL;
    SgbDouble m = {x}, e = {0x1p52};
    const uint64_t biased = (m.bits + (one - root_half)) >> 52;
    m.bits += one - (biased << 52);
    e.bits |= biased;
    const double z = (m.value - 1.0) / (m.value + 1.0), square = z * z;
    double series;
    SGB_POLYNOMIAL(double, fma, series, square, 2.0 / 15, 2.0 / 13, 2.0 / 11, 2.0 / 9, 2.0 / 7, 2.0 / 5,
                   2.0 / 3, 2.0);
    const double logarithm = fma(e.value - (0x1p52 + 1023), SGB_LN2, z * series);
    const double special = x > 0.0 ? x : x == 0.0 ? (double)-SGB_INFINITY : (double)SGB_NAN;
    return ((x > 0.0) & (x < 0x1p1000)) ? logarithm : special;
}

// Results far outside f32's range are only far outside it.
SGB_INLINE double sgb_wide_exp(double x) {
    const double carrier = 0x1.8p52 + 1023;
    x = x < -200.0 ? -200.0 : x;
    x = x > 200.0 ? 200.0 : x;
    SgbDouble n = {fma(x, 1.0 / SGB_LN2, carrier)};
    const double f = fma(carrier - n.value, SGB_LN2, x);
    double series;
    SGB_POLYNOMIAL(double, fma, series, f, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720,
                   1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1.0, 1.0);
    n.bits <<= 52;
    return series * n.value;
}

SGB_INLINE float sgb_log1p(float x) {
    const float logarithm = (float)sgb_wide_log(1.0 + (double)x);
    return fabsf(x) < 0x1p-25F ? x : logarithm;
}

SGB_INLINE float sgb_expm1(float x) {
    const float near = (float)((double)x * fma((double)x, 0.5, 1.0)),
                far = (float)(sgb_wide_exp((double)x) - 1.0);
    return fabsf(x) < 0x1p-14F ? near : far;
}

// With C's special cases.
SGB_INLINE float sgb_pow(float x, float y) {
    const int whole = rintf(y) == y, odd = whole & (rintf(0.5F * y) != 0.5F * y) & (y != 0.0F);
    const float power = (float)sgb_wide_exp((double)y * sgb_wide_log((double)fabsf(x)));
    const float size = (y == 0.0F) | (x == 1.0F) | ((x == -1.0F) & whole) ? 1.0F : power;
    const float result = odd ? copysignf(size, x) : size;
    return ((x < 0.0F) & (x > -SGB_INFINITY) & !whole) ? SGB_NAN : result;
}

// A whole number of quarter turns, and up to an eighth of a turn either way.
typedef struct {
    double quarters, turns;
} SgbAngle;

SGB_INLINE SgbAngle sgb_turned(SgbAngle angle, double turns) {
    const double sum = angle.turns + (turns - rint(turns)), quarters = rint(4.0 * sum);
    const SgbAngle result = {angle.quarters + quarters, fma(quarters, -0.25, sum)};
    return result;
}

// 1 / (2 pi) comes in pieces of 29 bits, so each product is exact, and so is dropping its whole turns.
SGB_INLINE SgbAngle sgb_angle_of(float radians) {
    const double pieces[] = {0x1.45f306dp-3,   0x1.9391054p-32, 0x1.4fe13abp-61, 0x1.d1f534dp-90,
                             0x1.b81b6c5p-119, 0x1.5993c4p-150, 0x1.c820ff2p-177};
    SgbAngle angle = {0.0, 0.0};
    SGB_UNROLL
    for (int i = 0; i < 7; i++)
        angle = sgb_turned(angle, (double)radians * pieces[i]);
    return angle;
}

// After `quarters` more, so 1 gives the cosine.
SGB_INLINE double sgb_wide_sine(SgbAngle angle, double quarters) {
    const double all = angle.quarters + quarters, quadrant = fma(rint(0.25 * all), -4.0, all);
    const double x = angle.turns * (2.0 * SGB_PI), square = x * x;
    double sine, cosine;
    SGB_POLYNOMIAL(double, fma, sine, square, -1.0 / 39916800, 1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6,
                   1.0);
    SGB_POLYNOMIAL(double, fma, cosine, square, -1.0 / 3628800, 1.0 / 40320, -1.0 / 720, 1.0 / 24, -0.5, 1.0);
    const double odd = quadrant * cosine, even = (quadrant == 0.0 ? x : -x) * sine;
    return fabs(quadrant) == 1.0 ? odd : even;
}

SGB_INLINE float sgb_sin(float x) {
    const float sine = (float)sgb_wide_sine(sgb_angle_of(x), 0.0);
    return x == 0.0F ? x : sine;
}

SGB_INLINE float sgb_tan(float x) {
    const SgbAngle angle = sgb_angle_of(x);
    const float tangent = (float)(sgb_wide_sine(angle, 0.0) / sgb_wide_sine(angle, 1.0));
    return x == 0.0F ? x : tangent;
}

// The polynomial interpolates erfinv(x) / x at Chebyshev's nodes, for sqrt(-log(1 - x x)) from 0 to 4.
SGB_INLINE float sgb_erfinv(float x) {
    const double t = fma(sqrt(0.0 - sgb_wide_log(fma((double)x, (double)-x, 1.0))), 0.5, -1.0);
    double ratio;
    SGB_POLYNOMIAL(double, fma, ratio, t, -0x1.89def684bda13p-8, -0x1.a526bed097b42p-8, 0x1.821f2db425ed3p-5,
                   0x1.83366fed097b3p-5, -0x1.61431b77b425fp-3, -0x1.43f474faaaaabp-3, 0x1.95d992fded098p-2,
                   0x1.475297d58e38ep-2, -0x1.4e941d1ff5aaap-1, -0x1.be009e2c3da12p-2, 0x1.b01bbbb9b1800p-1,
                   0x1.ac54fafe9097ap-2, -0x1.d423f0f8191bep-1, -0x1.173061cf9e38ep-2, 0x1.c06ed3bf67b20p-1,
                   0x1.254f572abe84dp-4, -0x1.880c6ab629084p-1, 0x1.e6dce0b151741p-4, 0x1.39e6d74ace79dp-1,
                   -0x1.180f6fb12a9d3p-2, -0x1.b4580d2f168c6p-2, 0x1.8c6e058692429p-2, 0x1.b7c75e129479cp-3,
                   -0x1.2217083044bc4p-1, 0x1.ce19f5e03e84dp-2, 0x1.d3ab9f1b6ca00p+0, 0x1.dbd8f2aa5c9c9p+0);
    const float inverse = (float)((double)x * ratio);
    return fabsf(x) == 1.0F ? x * SGB_INFINITY : inverse;
}

#endif
