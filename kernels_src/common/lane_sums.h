// A sum of products that up to 32 lanes share. Runs of eight terms go to 32 chains in turn, and neighbouring
// chains are then added in pairs, level by level. The host and the device both compile this file.
#ifndef SGB_KERNELS_COMMON_LANE_SUMS_H
#define SGB_KERNELS_COMMON_LANE_SUMS_H

#include "common/numbers.h"

// The fewest that take so many terms. The other chains would be zeros.
SGB_INLINE int sgb_lanes_for(int64_t terms) {
    int lanes = 1;
    while (lanes < 32 && 8 * lanes < terms)
        lanes *= 2;
    return lanes;
}

#ifdef __CUDACC_RTC__

SGB_INLINE float sgb_chained(float chain, const float (&x)[8], const float (&y)[8]) {
    SGB_UNROLL
    for (int i = 0; i < 8; i++)
        chain = fmaf(x[i], y[i], chain);
    return chain;
}

// A team is `lanes` neighbours, which all call it.
SGB_INLINE float sgb_team_sum(float chain, int lanes) {
    const uint32_t team = ~0U >> (32 - lanes) << (threadIdx.x % 32 & -lanes);
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2)
        chain += __shfl_xor_sync(team, chain, distance);
    return chain + 0.0F;
}

#else

typedef struct {
    float chains[32];
} SgbLaneSum;

// The next terms, from a multiple of 256 on.
SGB_INLINE void sgb_add_to_lanes(SgbLaneSum *sum, const float *x, const float *y, int count) {
    for (int i = 0; i < 8; i++)
        for (int j = i; j < count; j += 8)
            sum->chains[j / 8] = fmaf(x[j], y[j], sum->chains[j / 8]);
}

SGB_INLINE float sgb_lane_total(SgbLaneSum sum) {
    for (int count = 16; count > 0; count /= 2)
        for (int i = 0; i < count; i++)
            sum.chains[i] = sum.chains[2 * i] + sum.chains[2 * i + 1];
    return sum.chains[0] + 0.0F;
}

#endif

#endif
