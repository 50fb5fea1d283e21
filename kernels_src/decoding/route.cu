// Chooses each row's experts. A block is one warp, and takes one row.
#include "arch/ptx.cuh"
#include "decoding/experts.h"

SGB_INLINE float sum_lanes(float term, int lanes) {
#pragma unroll
    for (int distance = lanes / 2; distance; distance /= 2)
        term += __shfl_xor_sync(~0U, term, distance);
    return term + 0.0F;
}

// A lane has every 32nd expert.
template <int COUNT>
SGB_INLINE void route(const SgbRouteArgs &args) {
    const int lane = (int)lane_index();
    float values[COUNT], sums[COUNT], top = -SGB_INFINITY;
    with_type(args.type, [&](auto type) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            values[i] = sgb_row_value(type.value, 32 * i + lane < args.experts ? args.logits : 0,
                                      (int64_t)blockIdx.x * args.experts + 32L * i + lane, -SGB_INFINITY);
    });
#pragma unroll
    for (const float each : values)
        top = fmaxf(top, each);
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
        top = fmaxf(top, __shfl_xor_sync(~0U, top, distance));
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        sums[i] = values[i] = 32 * i + lane < args.experts ? sgb_exp(values[i] - (top + 0.0F)) : 0.0F;
    const float scale = 1.0F / sum_lanes(sgb_sum_few(sums, COUNT), 32);
    uint32_t ranks[COUNT], chosen = 0; // lane i ends with the i-th choice
    float weight = 0.0F;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        ranks[i] = 32 * i + lane < args.experts ? sgb_rank_of(values[i] * scale) : 0;
#pragma unroll 1
    for (int choice = 0; choice < args.top_k; choice++) {
        uint32_t best = 0;
        int place = SGB_MOST_EXPERTS;
#pragma unroll
        for (const uint32_t each : ranks)
            best = sgb_max(best, each);
        best = __reduce_max_sync(~0U, best);
#pragma unroll
        for (int i = COUNT - 1; i >= 0; i--)
            place = ranks[i] == best ? 32 * i + lane : place;
        place = __reduce_min_sync(~0U, place);
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            ranks[i] = place == 32 * i + lane ? 0 : ranks[i];
        if (lane == choice)
            chosen = place, weight = sgb_from_bits(best - 1);
    }
    if (args.normalize)
        weight /= sum_lanes(weight, SGB_MOST_CHOSEN);
    const uint64_t number = (uint64_t)blockIdx.x * args.top_k + lane;
    if (lane < args.top_k) {
        global_at<int64_t>(args.indices + 8 * number) = chosen;
        sgb_store(args.weight_type, args.weights + number * sgb_type_size(args.weight_type), weight);
    }
}

extern "C" __global__ void __launch_bounds__(32) SGB_KERNEL(const __grid_constant__ SgbRouteArgs args) {
    pdl_wait();
    if (args.experts <= 128)
        route<4>(args);
    else
        route<SGB_MOST_EXPERTS / 32>(args);
}
