// Exponentials, logarithms and their kin for every f64, from IEEE 754's basic operations alone. The host and
// the device both compile this file.
#ifndef SGB_KERNELS_WIDE_EXPONENTIALS_H
#define SGB_KERNELS_WIDE_EXPONENTIALS_H

#include "common/doubles.h"

#define SGB_WIDE_INFINITY ((double)SGB_INFINITY)
#define SGB_WIDE_NAN ((double)SGB_NAN)
// The first has 11 zeros at its end, so its product with an exponent is exact.
#define SGB_LN2_HIGH 0x1.62e42fefa38p-1
#define SGB_LN2_LOW 0x1.ef35793c7673p-45

// A number with twice the precision, as the sum of two.
typedef struct {
    double high, low;
} SgbPair;

SGB_INLINE SgbPair sgb_exact_sum(double a, double b) {
    const double sum = a + b, share = sum - a;
    const SgbPair both = {sum, (a - (sum - share)) + (b - share)};
    return both;
}

SGB_INLINE SgbPair sgb_pair_times(SgbPair x, double high, double low) {
    const double product = x.high * high;
    const SgbPair both = {product, fma(x.high, high, -product) + fma(x.high, low, x.low * high)};
    return both;
}

// For a whole n from -1022 to 1023.
SGB_INLINE double sgb_two_to(double n) {
    SgbDouble power = {n + (0x1.8p52 + 1023)};
    power.bits <<= 52;
    return power.value;
}

// e^x is 2^n (1 + first + rest).
typedef struct {
    double n, first, rest;
} SgbPower;

SGB_INLINE SgbPower sgb_power_of(double high, double low) {
    const double size = fabs(high), x = size > 750.0 ? copysign(750.0, high) : high;
    const double n = rint(x * (1.0 / SGB_LN2));
    const SgbPair r = sgb_exact_sum(fma(-n, SGB_LN2_HIGH, x), fma(-n, SGB_LN2_LOW, size > 750.0 ? 0.0 : low));
    double series;
    SGB_POLYNOMIAL(double, fma, series, r.high, 1.0 / 87178291200.0, 1.0 / 6227020800.0, 1.0 / 479001600,
                   1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720, 1.0 / 120,
                   1.0 / 24, 1.0 / 6, 0.5);
    const SgbPower power = {n, r.high, fma(r.high * r.high, series, fma(r.low, r.high, r.low))};
    return power;
}

// The power of two comes in halves, to reach overflow and the subnormals.
SGB_INLINE double sgb_value_of(SgbPower power) {
    const SgbPair lead = sgb_exact_sum(1.0, power.first);
    const double half = rint(0.5 * power.n);
    return (lead.high + (lead.low + power.rest)) * sgb_two_to(half) * sgb_two_to(power.n - half);
}

SGB_INLINE double sgb_exp64(double x) {
    return sgb_value_of(sgb_power_of(x, 0.0));
}

SGB_INLINE double sgb_expm1_64(double x) {
    const SgbPower power = sgb_power_of(x < -50.0 ? -50.0 : x, 0.0);
    const double scale = sgb_two_to(power.n),
                 near = fma(scale, power.rest, fma(scale, power.first, scale - 1.0));
    return x > 50.0 ? sgb_value_of(power) : x == 0.0 ? x : near;
}

SGB_INLINE int sgb_has_logarithm(double x) {
    return (x > 0.0) & (x < SGB_WIDE_INFINITY);
}

// For those. With x = 2^e m and z = (m - 1) / (m + 1), log(m) is 2 atanh(z).
SGB_INLINE SgbPair sgb_log_pair(double x) {
    const uint64_t one = 0x3FF0000000000000ULL, root_half = 0x3FE6A09E667F3BCDULL;
    SgbDouble m = {x * (x < 0x1p-1022 ? 0x1p54 : 1.0)}, biased = {0x1p52};
    const uint64_t field = (m.bits + (one - root_half)) >> 52;
    m.bits += one - (field << 52);
    biased.bits |= field;
    const double e = biased.value - (x < 0x1p-1022 ? 0x1p52 + 1077 : 0x1p52 + 1023), f = m.value - 1.0;
    const SgbPair divisor = sgb_exact_sum(m.value, 1.0);
    const double inverse = 1.0 / divisor.high, z = f * inverse, square = z * z;
    const double z_low = fma(-z, divisor.low, fma(-z, divisor.high, f)) * inverse;
    double series = 0.0;
    SGB_UNROLL
    for (int k = 25; k > 1; k -= 2)
        series = fma(series, square, 2.0 / k);
    const SgbPair lead = sgb_exact_sum(e * SGB_LN2_HIGH, 2.0 * z);
    const double rest = fma(z * square, series, fma(e, SGB_LN2_LOW, 2.0 * fma(z_low, square, z_low)));
    return sgb_exact_sum(lead.high, lead.low + rest);
}

SGB_INLINE double sgb_special_log(double x) {
    return x > 0.0 ? x : x == 0.0 ? -SGB_WIDE_INFINITY : SGB_WIDE_NAN;
}

// Times high + low, which gives any base.
SGB_INLINE double sgb_scaled_log(double x, double high, double low) {
    const SgbPair logarithm = sgb_pair_times(sgb_log_pair(x), high, low);
    return sgb_has_logarithm(x) ? logarithm.high + logarithm.low : sgb_special_log(x);
}

SGB_INLINE double sgb_log64(double x) {
    const double logarithm = sgb_log_pair(x).high;
    return sgb_has_logarithm(x) ? logarithm : sgb_special_log(x);
}

SGB_INLINE double sgb_log1p_64(double x) {
    const SgbPair sum = sgb_exact_sum(1.0, x), logarithm = sgb_log_pair(sum.high);
    const double result = logarithm.high + (logarithm.low + sum.low / sum.high);
    return x == 0.0 ? x : sgb_has_logarithm(sum.high) ? result : sgb_special_log(sum.high);
}

// With C's special cases.
SGB_INLINE double sgb_pow64(double x, double y) {
    const int whole = rint(y) == y, odd = whole & (rint(0.5 * y) != 0.5 * y);
    const SgbPair exponent = sgb_pair_times(sgb_log_pair(fabs(x)), y, 0.0);
    const int ordinary = sgb_has_logarithm(fabs(x));
    const double power = sgb_value_of(
        sgb_power_of(ordinary ? exponent.high : y * sgb_special_log(fabs(x)), ordinary ? exponent.low : 0.0));
    const double size = (y == 0.0) | (x == 1.0) | ((x == -1.0) & whole) ? 1.0 : power;
    return ((x < 0.0) & ordinary & !whole) ? SGB_WIDE_NAN : odd ? copysign(size, x) : size;
}

SGB_INLINE double sgb_logaddexp(double a, double b) {
    return (a < b ? b : a) + sgb_log1p_64(sgb_exp64(a == b ? 0.0 : -fabs(a - b)));
}

SGB_INLINE double sgb_sigmoid64(double x) {
    const double power = sgb_exp64(-fabs(x));
    return (x < 0.0 ? power : 1.0) / (1.0 + power);
}

// The hyperbolic sine for a sign of -1, and the cosine for 1. Squaring a half puts off the overflow.
SGB_INLINE double sgb_hyperbolic(double x, double sign) {
    const double size = fabs(x), grown = sgb_expm1_64(size > 700.0 ? 0.5 * size : size);
    const double near = sign < 0.0 ? grown + grown / (grown + 1.0) : grown + 1.0 + 1.0 / (grown + 1.0);
    return copysign(size > 700.0 ? 0.5 * grown * grown : 0.5 * near, sign < 0.0 ? x : 1.0);
}

SGB_INLINE double sgb_tanh64(double x) {
    const double grown = sgb_expm1_64(fabs(x) > 20.0 ? 40.0 : 2.0 * fabs(x));
    return copysign(grown / (grown + 2.0), x);
}

SGB_INLINE double sgb_atanh(double x) {
    return copysign(0.5 * sgb_log1p_64(2.0 * fabs(x) / (1.0 - fabs(x))), x);
}

SGB_INLINE double sgb_asinh(double x) {
    const double size = fabs(x), near = size + x * x / (1.0 + sqrt(fma(x, x, 1.0)));
    return copysign(sgb_log1p_64(size > 0x1p60 ? size : near) + (size > 0x1p60 ? SGB_LN2 : 0.0), x);
}

SGB_INLINE double sgb_acosh(double x) {
    const double past = x - 1.0, near = x < 1.0 ? SGB_WIDE_NAN : past + sqrt(past * (x + 1.0));
    return sgb_log1p_64(x > 0x1p60 ? x : near) + (x > 0x1p60 ? SGB_LN2 : 0.0);
}

#endif
