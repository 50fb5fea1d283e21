// For GPUs whose FP8 tensor cores are not used: codes as f16, which holds each exactly.
#pragma once

#include "arch/mma.cuh"

// Of the two codes in the low half.
SGB_INLINE uint32_t widened(uint32_t codes) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((uint16_t)codes));
#else
    // Placed as an f16's, the bits give the value over 256. Only NaN's carry into the exponent's highest.
    const uint32_t spread = permuted(codes, 0, 0x1404), size = (spread & 0x7F007F00) >> 1;
    const uint32_t placed = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(placed), "r"(0x5C005C00), "r"(0));
#endif
    return pair;
}
