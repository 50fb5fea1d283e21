// Vectors as wide as the instruction set that the including file is compiled for.
#ifndef SGB_CPU_LANES_H
#define SGB_CPU_LANES_H

#include <math.h>
#include <stdint.h>

#if defined(__AVX512BW__)
#include <immintrin.h>
#define LANES 16
#elif defined(__AVX2__) && defined(__FMA__)
#include <immintrin.h>
#define LANES 8
#else
#define LANES 4
#endif

typedef float Floats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

static inline Ints all_ints(int32_t value) {
    return (Ints){0} + value;
}

// `mask` is the result of a comparison.
static inline Ints pick(Ints mask, Ints yes, Ints no) {
    return (mask & yes) | (~mask & no);
}

static inline Ints max_ints(Ints a, Ints b) {
#if LANES == 16
    return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return pick(a > b, a, b);
#endif
}

// Of each pair of bytes.
static inline Words min_bytes(Words a, Words b) {
#if LANES == 16
    return (Words)_mm512_min_epu8((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (Words)_mm256_min_epu8((__m256i)a, (__m256i)b);
#else
    typedef uint8_t Bytes __attribute__((vector_size(LANES * 4)));
    return (Words)pick((Ints)((Bytes)a < (Bytes)b), (Ints)a, (Ints)b);
#endif
}

static inline Floats fused(float a, Floats b, Floats c) {
#if LANES == 16
    return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c);
#elif LANES == 8
    return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c);
#else
    for (int i = 0; i < LANES; i++)
        c[i] = fmaf(a, b[i], c[i]);
    return c;
#endif
}

static inline Floats to_floats(Ints values) {
    return __builtin_convertvector(values, Floats);
}

// Towards zero.
static inline Floats cut_to_floats(Words values) {
#if LANES == 16
    return _mm512_cvt_roundepu32_ps((__m512i)values, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC);
#else
    // Without the bit after its 24th, a number rounds down.
    const Words kept = values & ~(values >> 24);
    return 65536.0F * to_floats((Ints)(kept >> 16)) + to_floats((Ints)(kept & 0xFFFF));
#endif
}

// Towards zero.
static inline Ints to_ints(Floats values) {
    return __builtin_convertvector(values, Ints);
}

// For exponents from -126 to 127.
static inline Floats two_to_the(Ints exponents) {
    return (Floats)((Words)(exponents + 127) << 23);
}

// -127 for zeros and subnormals, and 128 for infinities and NaN.
static inline Ints exponents_of(Floats values) {
    return ((Ints)values >> 23 & 0xFF) - 127;
}

#endif
