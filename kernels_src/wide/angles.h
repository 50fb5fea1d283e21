// The circular functions and their inverses for every f64. The host and the device both compile this file.
#ifndef SGB_KERNELS_WIDE_ANGLES_H
#define SGB_KERNELS_WIDE_ANGLES_H

#include "wide/exponentials.h"

// A whole number of quarter turns, and up to an eighth of a turn either way.
typedef struct {
    double quarters;
    SgbPair turns;
} SgbTurns;

SGB_INLINE SgbTurns sgb_add_turns(SgbTurns angle, double turns) {
    const SgbPair sum = sgb_exact_sum(angle.turns.high, turns - rint(turns));
    const double quarters = rint(4.0 * sum.high);
    const SgbTurns result = {angle.quarters + quarters,
                             sgb_exact_sum(fma(quarters, -0.25, sum.high), sum.low + angle.turns.low)};
    return result;
}

// For a finite number from 0.5 up. Each half of its significand times a digit of 1 / (2 pi) is exact, and
// the digits that would give only whole turns are skipped.
SGB_INLINE SgbTurns sgb_turns_of(double radians) {
    static const int32_t DIGITS[] = {
        0x28BE60, 0xDB9391, 0x054A7F, 0x09D5F4, 0x7D4D37, 0x7036D8, 0xA5664F, 0x10E410, 0x7F9458, 0xEAF7AE,
        0xF1586D, 0xC91B8E, 0x909374, 0xB80192, 0x4BBA82, 0x746487, 0x3F877A, 0xC72C4A, 0x69CFBA, 0x208D7D,
        0x4BAED1, 0x213A67, 0x1C09AD, 0x17DF90, 0x4E6475, 0x8E60D4, 0xCE7D27, 0x2117E2, 0xEF7E4A, 0x0EC7FE,
        0x25FFF7, 0x816603, 0xFBCBC4, 0x62D682, 0x9B47DB, 0x4D9FB3, 0xC9F2C2, 0x6DD3D1, 0x8FD9A7, 0x97FA8B,
        0x5D49EE, 0xB1FAF9, 0x7C5ECF, 0x41CE7D, 0xE294A4, 0xBA9AFE, 0xD7EC47, 0xE35742, 0x1580CC, 0x11BF1E};
    const SgbDouble x = {radians};
    const uint64_t significand = (x.bits & ((1ULL << 52) - 1)) | 1ULL << 52;
    SgbTurns angle = {0.0, {0.0, 0.0}};
    for (int shift = 27; shift >= 0; shift -= 27) {
        const double part = (double)(int32_t)(significand >> shift & ((1U << 27) - 1));
        const int exponent = (int)(x.bits >> 52) - 1075 + shift, first = exponent > 0 ? exponent / 24 : 0;
        for (int k = first; k < first + 8; k++)
            angle = sgb_add_turns(angle, part * DIGITS[k] * sgb_two_to(exponent - 24 * (k + 1)));
    }
    return angle;
}

typedef struct {
    double sine, cosine;
} SgbPoint;

// Of that many quarter turns and up to pi / 4 radians more.
SGB_INLINE SgbPoint sgb_point_at(double quarters, SgbPair x) {
    const double square = x.high * x.high;
    double odd, even;
    SGB_POLYNOMIAL(double, fma, odd, square, 1.0 / 355687428096000.0, -1.0 / 1307674368000.0,
                   1.0 / 6227020800.0, -1.0 / 39916800, 1.0 / 362880, -1.0 / 5040, 1.0 / 120, -1.0 / 6);
    SGB_POLYNOMIAL(double, fma, even, square, 1.0 / 20922789888000.0, -1.0 / 87178291200.0, 1.0 / 479001600,
                   -1.0 / 3628800, 1.0 / 40320, -1.0 / 720, 1.0 / 24, -0.5);
    const double sine = x.high + fma(x.high * square, odd, x.low),
                 cosine = 1.0 + fma(square, even, -x.high * x.low);
    const int quadrant = (int)quarters & 3;
    const double sign = quadrant & 2 ? -1.0 : 1.0;
    const SgbPoint point = {sign * (quadrant & 1 ? cosine : sine), sign * (quadrant & 1 ? -sine : cosine)};
    return point;
}

SGB_INLINE SgbPoint sgb_point_after(SgbTurns angle) {
    return sgb_point_at(angle.quarters, sgb_pair_times(angle.turns, 2.0 * SGB_PI, 0x1.1a62633145c07p-52));
}

SGB_INLINE SgbPoint sgb_on_circle(double radians) {
    const double size = fabs(radians);
    const SgbPair near = {size < SGB_WIDE_INFINITY ? size : SGB_WIDE_NAN, 0.0};
    SgbPoint point = near.high > 0.785 ? sgb_point_after(sgb_turns_of(size)) : sgb_point_at(0.0, near);
    point.sine *= copysign(1.0, radians);
    return point;
}

// At pi times a finite x.
SGB_INLINE SgbPoint sgb_after_half_turns(double x) {
    const SgbTurns none = {0.0, {0.0, 0.0}};
    return sgb_point_after(sgb_add_turns(none, 0.5 * x));
}

SGB_INLINE double sgb_tan64(double x) {
    const SgbPoint point = sgb_on_circle(x);
    return point.sine / point.cosine;
}

// With C's special cases. Beyond pi / 8, the series starts from pi / 4.
SGB_INLINE double sgb_atan2(double y, double x) {
    const double up = fabs(y), along = fabs(x);
    const double slope = up == along ? (up == 0.0 ? 0.0 : 1.0) : up > along ? along / up : up / along;
    const double t = slope > 0.4142 ? (slope - 1.0) / (slope + 1.0) : slope, square = t * t;
    double series = 0.0;
    SGB_UNROLL
    for (int k = 43; k > 1; k -= 2)
        series = fma(series, -square, 1.0 / k);
    const double eighth = fma(-t * square, series, t) + (slope > 0.4142 ? 0.25 * SGB_PI : 0.0);
    const double quarter = up > along ? 0.5 * SGB_PI - eighth : eighth;
    return copysign(copysign(1.0, x) < 0.0 ? SGB_PI - quarter : quarter, y);
}

// The other coordinate of a point on the unit circle.
SGB_INLINE double sgb_other_side(double x) {
    return sqrt(fma(x, -x, 1.0));
}

SGB_INLINE double sgb_hypot(double a, double b) {
    const double x = fabs(a), y = fabs(b), large = x < y ? y : x, small = x < y ? x : y;
    const double scale = large > 0x1p500 ? 0x1p-600 : large < 0x1p-400 ? 0x1p600 : 1.0;
    const double length = sqrt(fma(large * scale, large * scale, small * scale * (small * scale))) / scale;
    return (x == SGB_WIDE_INFINITY) | (y == SGB_WIDE_INFINITY) ? SGB_WIDE_INFINITY : length;
}

#endif
