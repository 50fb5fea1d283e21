// The arithmetic of a Householder reflector, in f64 if SGB_DOUBLE is 1 and otherwise in f32.
// The host and the device both compile this file.
#ifndef SGB_KERNELS_QR_REFLECTOR_H
#define SGB_KERNELS_QR_REFLECTOR_H

#include "qr/args.h"

#if SGB_DOUBLE
typedef double Real;
typedef uint64_t RealBits;
enum { SGB_FRACTION_BITS = 52, SGB_EXPONENT_BIAS = 1023 };
#define SGB_REAL(function) function
#else
typedef float Real;
typedef uint32_t RealBits;
enum { SGB_FRACTION_BITS = 23, SGB_EXPONENT_BIAS = 127 };
#define SGB_REAL(function) function##f
#endif

typedef union {
    Real value;
    RealBits bits;
} SgbRealWord;

SGB_INLINE RealBits sgb_real_bits(Real value) {
    SgbRealWord word;
    word.value = value;
    return word.bits;
}

SGB_INLINE Real sgb_real_from(RealBits bits) {
    SgbRealWord word;
    word.bits = bits;
    return word.value;
}

SGB_INLINE Real sgb_fma(Real a, Real b, Real c) {
    return SGB_REAL(fma)(a, b, c);
}

// Orders magnitudes, with NaN above all.
SGB_INLINE RealBits sgb_size_bits(Real value) {
    return sgb_real_bits(value) & ~(RealBits)0 >> 1;
}

// Every result is stored through this, so that there is one NaN.
SGB_INLINE Real sgb_settled(Real value) {
#if SGB_DOUBLE
    return value != value ? sgb_real_from(~(RealBits)0 >> 1) : value;
#else
    return sgb_from_bits(sgb_round_f32(value));
#endif
}

SGB_INLINE Real *sgb_real_at(const SgbView *view, int64_t matrix, int64_t row, int64_t column) {
    return (Real *)sgb_pointer(sgb_address(view, matrix, row, column));
}

// The power of two that brings a column's largest magnitude near 1. It and its reciprocal are normal numbers.
SGB_INLINE Real sgb_column_scale(RealBits largest) {
    const RealBits field = largest >> SGB_FRACTION_BITS, most = 2 * SGB_EXPONENT_BIAS - 1;
    return sgb_real_from((most + 1 - (field < 1 ? 1 : field > most ? most : field)) << SGB_FRACTION_BITS);
}

typedef struct {
    Real beta, tau;
    Real factor; // turns the scaled tail into the reflector's
} SgbReflector;

// `squares` is the sum of the squares of the scaled tail.
SGB_INLINE SgbReflector sgb_reflector(Real alpha, Real scale, Real squares) {
    const Real scaled = alpha * scale, norm = SGB_REAL(sqrt)(sgb_fma(scaled, scaled, squares));
    const Real beta = sgb_real_bits(alpha) == sgb_size_bits(alpha) ? -norm : norm;
    const SgbReflector made = {sgb_settled(beta / scale), sgb_settled((beta - scaled) / beta),
                               1 / (scaled - beta)};
    return made;
}

// Row `row` of reflector j, with its implied zeros and one. `column` is where it is packed.
SGB_INLINE Real sgb_reflector_row(const Real *column, int j, int row) {
    return row > j ? column[row] : (Real)(row == j);
}

// What SGB_QR_START writes.
SGB_INLINE Real sgb_start_element(const SgbQrArgs *args, int64_t matrix, int64_t row, int64_t column) {
    if (!args->v.base)
        return (Real)(row == column);
    return row <= column ? *sgb_real_at(&args->v, matrix, row, column) : 0;
}

#endif
