// The Philox 4x32-10 generator of Salmon and others. The host and the device both compile this file.
#ifndef SGB_KERNELS_COMMON_PHILOX_H
#define SGB_KERNELS_COMMON_PHILOX_H

#include "common/numbers.h"

typedef struct {
    uint32_t at[4];
} SgbWords;

// Given this product in C, CUDA 13.0's assembler spends an instruction on adding 0 to its upper word.
// Attention's portable kernels keep that form all the same, since the other would make them spill.
SGB_INLINE uint64_t sgb_whole_product(uint32_t a, uint32_t b) {
#if defined(__CUDACC_RTC__) && !defined(SGB_PLAIN_PRODUCTS)
    uint64_t product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
    return product;
#else
    return (uint64_t)a * b;
#endif
}

SGB_INLINE SgbWords sgb_philox(uint64_t key, SgbWords words) {
    uint32_t low = (uint32_t)key, high = (uint32_t)(key >> 32);
    SGB_UNROLL
    for (int round = 0; round < 10; round++) {
        const uint64_t first = sgb_whole_product(words.at[0], 0xD2511F53U),
                       second = sgb_whole_product(words.at[2], 0xCD9E8D57U);
        const SgbWords next = {{(uint32_t)(second >> 32) ^ words.at[1] ^ low, (uint32_t)second,
                                (uint32_t)(first >> 32) ^ words.at[3] ^ high, (uint32_t)first}};
        words = next;
        low += 0x9E3779B9U;
        high += 0xBB67AE85U;
    }
    return words;
}

#endif
