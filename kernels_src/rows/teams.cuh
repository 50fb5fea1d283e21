// A team of blockDim.x threads folds a row on the pairwise tree, in runs of eight elements.
// A whole run's elements are neighbours. Otherwise they lie a team apart, so that a warp's are.
#pragma once

#include "rows/tree.cuh"

// Where a thread's runs lie.
struct Runs {
    int length;

    SGB_INLINE int step() { return WHOLE ? 1 : (int)blockDim.x; }
    SGB_INLINE int column_of(int run) {
        return 8 * run * (int)blockDim.x + (WHOLE ? 8 : 1) * (int)threadIdx.x;
    }
    SGB_METHOD int count_of(int run) const {
        return (length - column_of(run) + step() - 1) >> (WHOLE ? 0 : __popc(step() - 1));
    }
};

// Each lane keeps half of its sums and takes its partner's terms for those, until it has one.
SGB_INLINE float fold_lanes(Floats &sums) {
#pragma unroll
    for (int half = 4; half; half /= 2) {
        const bool upper = threadIdx.x & 4 * half;
#pragma unroll
        for (int i = 0; i < half; i++)
            sums[i] = (upper ? sums[i + half] : sums[i]) +
                      __shfl_xor_sync(~0U, upper ? sums[i] : sums[i + half], 4 * half);
    }
    constexpr int PARTNERS[] = {2, 1, 16, 8, 4}; // the last three have the other elements of a run
#pragma unroll
    for (int i = 0; i < 5; i++)
        sums[0] += __shfl_xor_sync(~0U, sums[0], PARTNERS[i]);
    return sums[0];
}

// Folds a team's first 32 threads, or fewer. The order of a maximum is free.
SGB_INLINE float fold_warp(bool maximum, Floats &sums) {
    const int lanes = (int)sgb_min(blockDim.x, 32U);
    if (!maximum && lanes == 32)
        return fold_lanes(sums);
#pragma unroll 1
    for (int half = lanes / 2; !maximum && half; half /= 2)
#pragma unroll
        for (float &sum : sums)
            sum += __shfl_xor_sync(~0U, sum, half);
#pragma unroll
    for (int half = 4; half; half /= 2)
#pragma unroll
        for (int i = 0; i < half; i++)
            sums[i] = sgb_row_join(maximum, sums[i], sums[i + half]);
#pragma unroll 1
    for (int half = lanes / 2; maximum && half; half /= 2)
        sums[0] = sgb_fmax(sums[0], __shfl_xor_sync(~0U, sums[0], half));
    return sums[0];
}

// Gives every thread of the team the total. That lies after the levels in shared memory.
SGB_INLINE float fold_team(bool maximum, int depth, Floats &sums) {
#pragma unroll
    for (int half = 4; !WHOLE && half; half /= 2)
#pragma unroll
        for (int i = 0; i < half; i++)
            sums[i] = sgb_row_join(maximum, sums[i], sums[i + half]),
            sums[i + half] = sgb_row_padding(maximum);
    if (blockDim.x <= 32)
        return fold_warp(maximum, sums);
    const uint32_t own = own_thread();
    fold_threads(maximum, sums, threadIdx.x, blockDim.x, 128, 1);
    if (threadIdx.x >= 32 && threadIdx.x < 128)
#pragma unroll
        for (int i = 0; i < 8; i++)
            slot(0, i, own) = sums[i];
    __syncthreads();
    float &total = slot(sgb_max(depth, 1), 0, threadIdx.y);
    if (threadIdx.x < 32) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float odd = slot(0, i, own + 32);
            if (blockDim.x > 64) {
                sums[i] = sgb_row_join(maximum, sums[i], slot(0, i, own + 64));
                odd = sgb_row_join(maximum, odd, slot(0, i, own + 96));
            }
            sums[i] = sgb_row_join(maximum, sums[i], odd);
        }
        const float folded = fold_warp(maximum, sums);
        if (threadIdx.x == 0)
            total = folded;
    }
    __syncthreads();
    return total;
}
