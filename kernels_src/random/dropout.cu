// Draws a mask and applies it. A thread takes a run of eight elements, which it loads while it draws.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "common/eights.cuh"
#include "common/runs.cuh"
#include "random/args.h"

template <int TYPE>
SGB_INLINE void drop_out(const SgbDropoutArgs &args, uint64_t seed, int64_t first) {
    constexpr int SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2;
    const int count = clamped(args.mask.count - first, 8);
    Eight<2 * SIZE> fetched;
    fetched.load(TYPE, args.x + first * SIZE, SIZE, count);
    const SgbWords drawn[] = {sgb_draw(seed, first / 4, 0), sgb_draw(seed, first / 4 + 1, 0)};
    Vector<uint32_t, 2> kept = {};
    Floats values;
    fetched.widen(TYPE, values);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        kept.at[i / 4] |= (uint32_t)(drawn[i / 4].at[i % 4] < args.mask.range) << i % 4 * 8;
        values[i] = sgb_dropped_out(&args, values[i], drawn[i / 4].at[i % 4]);
    }
    store_bytes<2>(args.mask.out + first, kept, count);
    store_eight(TYPE, args.out + first * SIZE, SIZE, count, values);
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbDropoutArgs args) {
    pdl_wait();
    const uint64_t seed = sgb_seed(&args.mask);
    with_type(args.type, [&](auto type) {
        for_each_cell(1, 1, (args.mask.count + 7) / 8, [&](int64_t, int64_t, int64_t run) {
            drop_out<decltype(type)::value>(args, seed, 8 * run);
        });
    });
}
