// Elementary functions, from IEEE 754's basic operations alone, so that every GPU and the CPU agree on them.
// The host and the device both compile this file.
#ifndef SGB_KERNELS_COMMON_FUNCTIONS_H
#define SGB_KERNELS_COMMON_FUNCTIONS_H

#include "common/numbers.h"

#define SGB_INFINITY sgb_from_bits(0x7F800000U)

// NaNs are ignored. Which zero comes out is not defined, so add +0 to the last result.
SGB_INLINE float sgb_fmax(float so_far, float value) {
#ifdef __CUDACC_RTC__
    return fmaxf(so_far, value);
#else
    return value > so_far ? value : so_far;
#endif
}

// A NaN stays one. `least` must not be a zero.
SGB_INLINE float sgb_at_least(float x, float least) {
#ifdef __CUDACC_RTC__
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(least));
    return x;
#else
    return x < least ? least : x;
#endif
}

// 1 / x, for x from 1 to 2^126 or NaN. A GPU's division ends in the same steps, but first tests the range.
SGB_INLINE float sgb_reciprocal(float x) {
#ifdef __CUDACC_RTC__
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
    return fmaf(estimate, fmaf(-x, estimate, 1.0F), estimate);
#else
    return 1.0F / x;
#endif
}

// For f from -0.5 to 0.5.
SGB_INLINE float sgb_exp2_of_fraction(float f) {
    float power = fmaf(0x1.41fb66p-13F, f, 0x1.5f3ed8p-10F);
    power = fmaf(power, f, 0x1.3b2d4ep-7F);
    power = fmaf(power, f, 0x1.c6aee8p-5F);
    power = fmaf(power, f, 0x1.ebfbdcp-3F);
    power = fmaf(power, f, 0x1.62e43p-1F);
    return fmaf(power, f, 1.0F);
}

// For x from -127 to 128. Below -126.5 it is 0.
SGB_INLINE float sgb_exp2_in_range(float x) {
    const float carrier = 0x1.8p23F + 127, n = x + carrier;
    return sgb_exp2_of_fraction(x - (n - carrier)) * sgb_from_bits(sgb_to_bits(n) << 23);
}

// Below -126 it is 0, and from 127.5 infinite.
SGB_INLINE float sgb_exp2(float x) {
    return sgb_exp2_in_range(x < -126.0F ? -127.0F : x > 128.0F ? 128.0F : x);
}

// For x up to 88. Below -87.68 it is 0. It is 2^n 2^f, for the nearest whole n and a polynomial in f.
SGB_INLINE float sgb_exp(float x) {
    const float log2e = 0x1.715476p0F, log2e_rest = 0x1.4ae0cp-26F, carrier = 0x1.8p23F + 127;
    x = sgb_at_least(x, -88.0F);
    const float n = fmaf(x, log2e, carrier), f = fmaf(x, log2e_rest, fmaf(x, log2e, carrier - n));
    return sgb_exp2_of_fraction(f) * sgb_from_bits(sgb_to_bits(n) << 23);
}

// For a finite x from 1 up, or NaN. With x = 2^e (1 + f) and z = f / (2 + f), log(1 + f) is 2 atanh(z).
SGB_INLINE float sgb_log(float x) {
    const uint32_t root_half = 0x3F3504F3U, e = (sgb_to_bits(x) - root_half) >> 23;
    const float f = sgb_from_bits(sgb_to_bits(x) - (e << 23)) - 1.0F, z = f / (2.0F + f), square = z * z;
    const float series =
        square * fmaf(fmaf(fmaf(2.0F / 9, square, 2.0F / 7), square, 2.0F / 5), square, 2.0F / 3);
    const float logarithm =
        fmaf((float)e, 0x1.62e43p-1F, fmaf((float)e, -0x1.05c61p-29F, fmaf(z, series - f, f)));
    return x != x ? x : logarithm;
}

// Near 0 a Taylor series, since the quotient would lose its digits there.
SGB_INLINE float sgb_tanh(float x) {
    const float square = x * x, size = fabsf(x) > 10.0F ? 10.0F : fabsf(x);
    float series = fmaf(-1382.0F / 155925, square, 62.0F / 2835);
    series = fmaf(fmaf(fmaf(series, square, -17.0F / 315), square, 2.0F / 15), square, -1.0F / 3);
    const float quotient = fmaf(-2.0F, sgb_reciprocal(sgb_exp(2.0F * size) + 1.0F), 1.0F);
    return size < 0.35F ? fmaf(x * square, series, x) : copysignf(quotient, x);
}

#endif
