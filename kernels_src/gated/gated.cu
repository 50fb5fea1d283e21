// One pass of one gated activation. A thread takes a run of eight elements.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "gated/args.h"

template <int TYPE, Layout LAYOUT>
SGB_INLINE void run(const SgbGatedArgs &args, int64_t row, int64_t column) {
    constexpr int SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2;
    const int count = LAYOUT == WHOLE_RUN ? 8 : clamped(args.length - column, 8);
    const int64_t from = (row * args.pitch + column) * SIZE, dense = (row * args.length + column) * SIZE;
    Eight<2 * SIZE> runs[3];
    runs[0].template load<LAYOUT>(TYPE, args.gate + from, SIZE, count);
    if (args.up)
        runs[1].template load<LAYOUT>(TYPE, args.up + from, SIZE, count);
    if (SGB_BACKWARD)
        runs[2].template load<LAYOUT>(TYPE, args.grad + dense, SIZE, count);
    Floats gate, up = {1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F}, grad, activated, products;
    runs[0].widen(TYPE, gate);
    if (args.up)
        runs[1].widen(TYPE, up);
    const auto activate = [&] {
#pragma unroll
        for (int i = 0; i < 8; i++)
            activated[i] = sgb_activated(SGB_ACTIVATION, TYPE, gate[i]);
    };
    const auto store_times = [&](uint64_t to, const Floats &factors) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            products[i] = activated[i] * factors[i];
        store_eight<LAYOUT>(TYPE, to, SIZE, count, products);
    };
    if (!SGB_BACKWARD) {
        activate();
        store_times(args.out + (row * args.out_pitch + column) * SIZE, up);
        return;
    }
    runs[2].widen(TYPE, grad);
#pragma unroll
    for (int i = 0; i < 8; i++)
        products[i] = sgb_gate_gradient(SGB_ACTIVATION, TYPE, gate[i], up[i], grad[i]);
    store_eight<LAYOUT>(TYPE, args.out + from, SIZE, count, products);
    if (args.up || args.activated)
        activate(); // after the slope, whose sigmoid it then shares
    if (args.up)
        store_times(args.dup + from, grad);
    if (args.activated)
        store_times(args.activated + dense, up);
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbGatedArgs args) {
    const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x, row = sgb_divide(index, &args.across);
    const int64_t column = 8LL * (index - row * args.across.value);
    const uint64_t addresses = args.out | args.gate | args.up | args.grad | args.dup | args.activated;
    const bool whole = (addresses | 2 * (args.length | args.pitch | args.out_pitch)) % 16 == 0;
    pdl_wait();
    if (row < args.rows && whole && args.type == SGB_TYPE_BF16)
        run<SGB_TYPE_BF16, WHOLE_RUN>(args, row, column);
    else if (row < args.rows)
        with_type(args.type, [&](auto type) { run<type.value, ANY_RUN>(args, row, column); });
}
