// Folds the accumulators of a row by halves: j with j + 128, then j with j + 64, and so on.
#pragma once

#include "arch/ptx.cuh"
#include "rows/formulas.h"

// Of accumulators that are evenly spaced.
template <int COUNT, class Join>
SGB_INLINE float fold_own(float (&own)[COUNT], Join join) {
#pragma unroll
    for (int half = COUNT / 2; half > 0; half /= 2)
#pragma unroll
        for (int i = 0; i < half; i++)
            own[i] = join(own[i], own[i + half]);
    return own[0];
}

// A lane has accumulators lane, lane + 32 and so on. Every lane gets the result.
template <class Join>
SGB_INLINE float fold_warp(float (&own)[SGB_ROW_LANES / 32], Join join) {
    float value = fold_own(own, join);
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value = join(value, __shfl_xor_sync(~0U, value, distance));
    return value;
}

struct Add {
    SGB_METHOD float operator()(float a, float b) const { return a + b; }
};
