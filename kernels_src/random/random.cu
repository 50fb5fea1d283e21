// One distribution. A thread takes a run of eight elements.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "common/eights.cuh"
#include "common/runs.cuh"
#include "random/args.h"

SGB_INLINE void fill(const SgbRandomArgs &args, uint64_t seed, int64_t first) {
    const int count = clamped(args.count - first, 8);
    const SgbWords drawn[] = {sgb_draw(seed, first / 4, 0), sgb_draw(seed, first / 4 + 1, 0)};
    const auto word = [&](int i) { return drawn[i / 4].at[i % 4]; };
    const auto high = [&](int i) { return sgb_draw(seed, first / 4 + i / 4, 1).at[i % 4]; };
    Floats values;
    uint64_t truths = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        if constexpr (SGB_DISTRIBUTION == SGB_UNIFORM)
            values[i] = sgb_uniform(args.type, args.p, args.q, word(i));
        else if constexpr (SGB_DISTRIBUTION == SGB_NORMAL)
            values[i] = sgb_normal(args.p, args.q, word(i & ~1), word(i | 1), i % 2);
        else if constexpr (SGB_DISTRIBUTION == SGB_BERNOULLI)
            truths |= (uint64_t)(word(i) < args.range) << 8 * i;
        else if constexpr (SGB_DISTRIBUTION == SGB_EXPONENTIAL)
            values[i] = sgb_exponential(args.p, word(i), high(i));
        else if (i < count)
            global_at<uint64_t>(args.out + 8 * (first + i)) = sgb_integer(&args, word(i), high(i));
    }
    if constexpr (SGB_DISTRIBUTION == SGB_BERNOULLI)
        store_bytes<2>(args.out + first, {{(uint32_t)truths, (uint32_t)(truths >> 32)}}, count);
    else if constexpr (SGB_DISTRIBUTION != SGB_INTEGERS)
        store_eight(args.type, args.out + first * sgb_type_size(args.type), sgb_type_size(args.type), count,
                    values);
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbRandomArgs args) {
    pdl_wait();
    const uint64_t seed = sgb_seed(&args);
    if (args.positions)
        for_each_cell(1, 1, args.count, [&](int64_t, int64_t, int64_t i) {
            sgb_draw_at_position(&args, SGB_DISTRIBUTION, seed, i);
        });
    else
        for_each_cell(1, 1, (args.count + 7) / 8,
                      [&](int64_t, int64_t, int64_t run) { fill(args, seed, 8 * run); });
}
