// The steps of a quantiser: finding a scope's largest magnitude, dividing by its scale, and encoding.
#pragma once

#include "arch/ptx.cuh"
#include "quantized/codes.h"

template <int N>
SGB_INLINE float largest_of(const float (&values)[N], float so_far) {
#pragma unroll
    for (const float value : values)
        so_far = sgb_absmax(so_far, value);
    return so_far;
}

// Over each aligned group of `lanes`.
SGB_INLINE float largest_of_lanes(float size, int lanes) {
    const uint32_t lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32,
                   group = ~0U >> (32 - lanes) << (lane & -lanes);
    for (int distance = 1; distance < lanes; distance *= 2)
        size = sgb_absmax(size, __shfl_xor_sync(group, size, distance));
    return size;
}

// It takes a float of shared memory for each warp.
SGB_INLINE float largest_of_block(float size) {
    float *of_warps = &shared_at<float>(shared_start());
    size = largest_of_lanes(size, 32);
    __syncthreads();
    if (lane_index() == 0)
        of_warps[threadIdx.x / 32] = size;
    __syncthreads();
    for (uint32_t warp = 0; warp < blockDim.x / 32; warp++)
        size = sgb_absmax(size, of_warps[warp]);
    return size;
}

template <int N>
SGB_INLINE void divide(float (&values)[N], float scale) {
    const float reciprocal = 1.0F / scale;
    if (__builtin_expect(sgb_must_divide(reciprocal), 0)) {
#pragma unroll
        for (float &value : values)
            value /= scale;
    } else {
#pragma unroll
        for (float &value : values)
            value *= reciprocal;
    }
}

// Gives what sgb_encode_e4m3() does, for a word of codes.
SGB_INLINE uint32_t encode_four(const float *values) {
#if __CUDA_ARCH__ >= 890
    uint16_t low, high;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(values[1]), "f"(values[0]));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(values[3]), "f"(values[2]));
    return low | (uint32_t)high << 16;
#else
    return sgb_encode_e4m3(values[0]) | sgb_encode_e4m3(values[1]) << 8 | sgb_encode_e4m3(values[2]) << 16 |
           sgb_encode_e4m3(values[3]) << 24;
#endif
}

// Likewise for eight values.
SGB_INLINE Vector<uint32_t, 2> encode_run(const float *values) {
    return {{encode_four(values), encode_four(values + 4)}};
}
