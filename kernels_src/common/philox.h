// The Philox 4x32-10 generator of Salmon and others. The host and the device both compile this file.
#ifndef SGB_KERNELS_COMMON_PHILOX_H
#define SGB_KERNELS_COMMON_PHILOX_H

#include "common/numbers.h"

typedef struct {
    uint32_t at[4];
} SgbWords;

SGB_INLINE SgbWords sgb_philox(uint64_t key, SgbWords words) {
    uint32_t low = (uint32_t)key, high = (uint32_t)(key >> 32);
    SGB_UNROLL
    for (int round = 0; round < 10; round++) {
        const uint64_t first = (uint64_t)words.at[0] * 0xD2511F53U,
                       second = (uint64_t)words.at[2] * 0xCD9E8D57U;
        const SgbWords next = {{(uint32_t)(second >> 32) ^ words.at[1] ^ low, (uint32_t)second,
                                (uint32_t)(first >> 32) ^ words.at[3] ^ high, (uint32_t)first}};
        words = next;
        low += 0x9E3779B9U;
        high += 0xBB67AE85U;
    }
    return words;
}

#endif
