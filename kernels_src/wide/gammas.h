// The gamma function's logarithm and its first two derivatives. The host and the device both compile this
// file.
//
// Each steps up to 12, where Stirling's series is exact enough, and reflects a negative argument.
#ifndef SGB_KERNELS_WIDE_GAMMAS_H
#define SGB_KERNELS_WIDE_GAMMAS_H

#include "wide/angles.h"

#define SGB_STIRLING_START 12.0

SGB_INLINE double sgb_lgamma(double x) {
    if (x == 1.0 || x == 2.0)
        return 0.0;
    if (fabs(x) == SGB_WIDE_INFINITY || (x <= 0.0 && rint(x) == x))
        return SGB_WIDE_INFINITY;
    const int reflects = x < -0x1p-60; // nearer to 0, it is -log(|x|) on both sides
    double z = fabs(x), product = 1.0, series;
    for (int step = 0; step < SGB_STIRLING_START && z < SGB_STIRLING_START; step++, z += 1.0)
        product *= z;
    if (reflects)
        product /= fabs(x * sgb_after_half_turns(x).sine) * (1.0 / SGB_PI);
    SGB_POLYNOMIAL(double, fma, series, 1.0 / (z * z), 1.0 / 156, -691.0 / 360360, 1.0 / 1188, -1.0 / 1680,
                   1.0 / 1260, -1.0 / 360, 1.0 / 12);
    const double stirling = fma(z - 0.5, sgb_log64(z) - 1.0, series / z + (0x1.d67f1c864beb5p-1 - 0.5));
    return (stirling - sgb_log64(product)) * (reflects ? -1.0 : 1.0);
}

SGB_INLINE double sgb_digamma(double x) {
    if (x <= 0.0 && rint(x) == x)
        return x == 0.0 ? -1.0 / x : SGB_WIDE_NAN;
    double z = x < 0.0 ? 1.0 - x : x, sum = 0.0, series;
    for (int step = 0; step < SGB_STIRLING_START && z < SGB_STIRLING_START; step++, z += 1.0)
        sum += 1.0 / z;
    if (x < 0.0) {
        const SgbPoint point = sgb_after_half_turns(x);
        sum += SGB_PI * point.cosine / point.sine;
    }
    SGB_POLYNOMIAL(double, fma, series, 1.0 / (z * z), 1.0 / 12, -691.0 / 32760, 1.0 / 132, -1.0 / 240,
                   1.0 / 252, -1.0 / 120, 1.0 / 12);
    return sgb_log64(z) - (0.5 + series / z) / z - sum;
}

SGB_INLINE double sgb_trigamma(double x) {
    if (x == -SGB_WIDE_INFINITY)
        return SGB_WIDE_NAN;
    double z = x < 0.0 ? 1.0 - x : x, sum = 0.0, series;
    for (int step = 0; step < SGB_STIRLING_START && z < SGB_STIRLING_START; step++, z += 1.0)
        sum += 1.0 / (z * z);
    SGB_POLYNOMIAL(double, fma, series, 1.0 / (z * z), 7.0 / 6, -691.0 / 2730, 5.0 / 66, -1.0 / 30, 1.0 / 42,
                   -1.0 / 30, 1.0 / 6);
    sum += (1.0 + (0.5 + series / z) / z) / z;
    if (!(x < 0.0))
        return sum;
    const double ratio = SGB_PI / sgb_after_half_turns(x).sine;
    return ratio * ratio - sum;
}

#endif
