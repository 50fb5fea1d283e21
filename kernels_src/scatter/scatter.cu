// One level of a scatter's sums. Threads whose position starts a group add that group's terms.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "scatter/args.h"

// The first position from `low` to `high` that is `past`, by bisection.
template <class Past>
SGB_INLINE int64_t find(int64_t low, int64_t high, Past past) {
    while (low < high)
        if (const int64_t middle = (low + high) / 2; past(middle))
            high = middle;
        else
            low = middle + 1;
    return low;
}

// Any 2^shift aligned positions start at most two stored sums: one that is its target's first, and one that
// is not.
SGB_INLINE uint64_t sum_row(const SgbScatterArgs &args, uint64_t sums, int shift, int64_t position,
                            bool first) {
    return sums + 4 * args.width * (2 * (position >> shift) + first);
}

SGB_INLINE void add_group(const SgbScatterArgs &args, int64_t position) {
    const int64_t target = sgb_target(&args, position), span = 1LL << args.shift;
    const auto is_own = [&](int64_t i) { return i >= 0 && i < args.count && sgb_target(&args, i) == target; };
    const bool first = !is_own(position - 1);
    if (target < 0 || target >= args.out_rows || (first && args.shift && !is_own(position + span)))
        return;
    if (!first && (!is_own(position - SGB_SCATTER_GROUP * span) ||
                   (position - find(0, position, is_own)) & (SGB_SCATTER_GROUP * span - 1)))
        return;
    const int terms =
        is_own(position + span)
            ? (int)find(2, SGB_SCATTER_GROUP + 1, [&](int64_t i) { return !is_own(position + i * span); })
            : 1;
    const int type = args.shift ? SGB_TYPE_F32 : args.type, size = sgb_type_size(type);
#pragma unroll 1
    for (int64_t column = 8 * threadIdx.x; column < args.width; column += 8 * blockDim.x) {
        const int count = clamped(args.width - column, 8), out_size = sgb_type_size(args.out_type);
        Floats sums = {}, values;
#pragma unroll 1
        for (int i = 0; i < sgb_min<int>(terms, SGB_SCATTER_GROUP); i++) {
            const uint64_t row =
                args.shift ? sum_row(args, args.below, args.shift, position + i * span, first && i == 0)
                           : sgb_source_row(&args, position + i);
            load_eight(type, row + column * size, size, count, values);
#pragma unroll
            for (int j = 0; j < 8; j++)
                sums[j] += values[j];
        }
        if (!first || terms > SGB_SCATTER_GROUP) {
            store_eight(SGB_TYPE_F32,
                        sum_row(args, args.sums, args.shift + SGB_SCATTER_BITS, position, first) + 4 * column,
                        4, count, sums);
            continue;
        }
        const uint64_t to = args.out + (target * args.width + column) * out_size;
        load_eight(args.out_type, to, out_size, count, values);
#pragma unroll
        for (int j = 0; j < 8; j++)
            values[j] = fmaf(args.alpha, sums[j], values[j]);
        store_eight(args.out_type, to, out_size, count, values);
    }
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbScatterArgs args) {
    pdl_wait();
    if (const int64_t position = (int64_t)blockIdx.x * blockDim.y + threadIdx.y; position < args.count)
        add_group(args, position);
}
