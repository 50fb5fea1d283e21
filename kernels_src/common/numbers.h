// Number formats. The host and the device both compile this file.
#ifndef SGB_KERNELS_COMMON_NUMBERS_H
#define SGB_KERNELS_COMMON_NUMBERS_H

#ifdef __CUDACC_RTC__
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef int int32_t;
typedef unsigned long long uint64_t;
typedef long long int64_t;
#define SGB_INLINE static __device__ __forceinline__
#define SGB_UNROLL _Pragma("unroll")
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#define SGB_INLINE static inline
#define SGB_UNROLL _Pragma("GCC unroll 32")
#endif

// The values of SGB_F32, SGB_BF16, SGB_F16 and SGB_BOOL; kernels cannot include the public header.
// A kernel that is compiled for SGB_TYPE_16, which is no public type, takes either 16-bit format and learns
// which when it runs.
enum { SGB_TYPE_F32, SGB_TYPE_BF16, SGB_TYPE_F16, SGB_TYPE_BOOL = 6, SGB_TYPE_16 = 16 };

SGB_INLINE int sgb_type_size(int type) {
    return type == SGB_TYPE_F32 ? 4 : 2;
}

SGB_INLINE int32_t sgb_between(int32_t number, int32_t least, int32_t most) {
    const int32_t capped = most < number ? most : number;
    return least < capped ? capped : least;
}

#ifdef __CUDACC_RTC__

// NVRTC 12.9 and 13.0 never finish inferring the address spaces of some kernels. Those take plain pointers,
// whose loads and stores are a little slower.
SGB_INLINE void *sgb_pointer(uint64_t address) {
#ifdef SGB_PLAIN_POINTERS
    return (void *)address; // NOLINT(performance-no-int-to-ptr): addresses cross as integers
#else
    return __cvta_global_to_generic(address);
#endif
}

SGB_INLINE float sgb_from_bits(uint32_t bits) {
    return __uint_as_float(bits);
}

SGB_INLINE uint32_t sgb_to_bits(float value) {
    return __float_as_uint(value);
}

// The GPU's arithmetic already returns the contract's NaN.
SGB_INLINE uint32_t sgb_round_f32(float value) {
    return __float_as_uint(value);
}

SGB_INLINE float sgb_widen_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

SGB_INLINE uint16_t sgb_round_bf16(float value) {
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

SGB_INLINE uint16_t sgb_round_f16(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#else

SGB_INLINE void *sgb_pointer(uint64_t address) {
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr): addresses cross as integers
}

SGB_INLINE float sgb_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SGB_INLINE uint32_t sgb_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SGB_INLINE uint32_t sgb_round_f32(float value) {
    return isnan(value) ? 0x7FFFFFFFU : sgb_to_bits(value);
}

SGB_INLINE float sgb_widen_f16(uint16_t bits) {
    const uint32_t sign = (uint32_t)(bits & 0x8000U) << 16, magnitude = bits & 0x7FFFU;
    if (magnitude >= 0x7C00U)
        return sgb_from_bits(sign | 0x7F800000U | magnitude << 13);
    if (magnitude >= 0x0400U)
        return sgb_from_bits(sign | ((magnitude << 13) + (112U << 23)));
    return sgb_from_bits(sign | sgb_to_bits((float)magnitude * 0x1p-24F));
}

// Drops 1 to 31 low bits, rounding to nearest even.
SGB_INLINE uint32_t sgb_shift_rounded(uint32_t value, uint32_t shift) {
    return (value + (1U << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

SGB_INLINE uint16_t sgb_round_bf16(float value) {
    return isnan(value) ? 0x7FFF : (uint16_t)sgb_shift_rounded(sgb_to_bits(value), 16);
}

// It has no branches, so loops over it can be vectorised.
SGB_INLINE uint16_t sgb_round_f16(float value) {
    const uint32_t bits = sgb_to_bits(value), sign = bits >> 16 & 0x8000U;
    const uint32_t magnitude = bits & 0x7FFFFFFFU, exponent = magnitude >> 23;
    const uint32_t least_normal = 127 - 14, vanishing = 127 - 26;
    const uint32_t at_most = exponent < least_normal ? exponent : least_normal;
    const uint32_t kept = at_most > vanishing ? at_most : vanishing;
    const uint32_t rounded = sgb_shift_rounded(magnitude + 0x800000U - (at_most << 23), 126 - kept);
    return (uint16_t)(magnitude > 0x7F800000U ? 0x7FFFU : sign | (rounded < 0x7C00U ? rounded : 0x7C00U));
}

#endif

SGB_INLINE float sgb_widen(int type, uint16_t bits) {
    return type == SGB_TYPE_BF16 ? sgb_from_bits((uint32_t)bits << 16) : sgb_widen_f16(bits);
}

// What storing and loading it would give.
SGB_INLINE float sgb_rounded_to(int type, float value) {
#ifdef __CUDACC_RTC__
    if (type == SGB_TYPE_BF16) { // rounding a pair is quicker, and leaves the first one in its place
        uint32_t pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value), "f"(0.0F));
        return sgb_from_bits(pair);
    }
#endif
    return type == SGB_TYPE_F32
               ? value
               : sgb_widen(type, type == SGB_TYPE_BF16 ? sgb_round_bf16(value) : sgb_round_f16(value));
}

SGB_INLINE float sgb_load(int type, uint64_t address) {
    if (type == SGB_TYPE_F32)
        return sgb_from_bits(*(const uint32_t *)sgb_pointer(address));
    return sgb_widen(type, *(const uint16_t *)sgb_pointer(address));
}

SGB_INLINE void sgb_store(int type, uint64_t address, float value) {
    if (type == SGB_TYPE_F32)
        *(uint32_t *)sgb_pointer(address) = sgb_round_f32(value);
    else
        *(uint16_t *)sgb_pointer(address) =
            type == SGB_TYPE_BF16 ? sgb_round_bf16(value) : sgb_round_f16(value);
}

#endif
