// One pass of one gated activation. A thread takes a run of eight elements.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "gated/args.h"

template <int TYPE>
SGB_INLINE void run(const SgbGatedArgs &args, int64_t row, int64_t column) {
    constexpr int SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2;
    const int count = clamped(args.length - column, 8);
    const int64_t from = (row * args.pitch + column) * SIZE, to = (row * args.out_pitch + column) * SIZE;
    Eight<2 * SIZE> runs[3];
    runs[0].load(TYPE, args.gate + from, SIZE, count);
    if (args.up)
        runs[1].load(TYPE, args.up + from, SIZE, count);
    if (SGB_BACKWARD)
        runs[2].load(TYPE, args.grad + (row * args.length + column) * SIZE, SIZE, count);
    Floats gate, up = {1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F}, grad, products;
    runs[0].widen(TYPE, gate);
    if (args.up)
        runs[1].widen(TYPE, up);
    if (SGB_BACKWARD)
        runs[2].widen(TYPE, grad);
    if (!SGB_BACKWARD || args.up) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            products[i] = sgb_activated(SGB_ACTIVATION, TYPE, gate[i]) * (SGB_BACKWARD ? grad[i] : up[i]);
        store_eight(TYPE, (SGB_BACKWARD ? args.dup : args.out) + to, SIZE, count, products);
    }
    if (SGB_BACKWARD) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            products[i] = sgb_gate_gradient(SGB_ACTIVATION, TYPE, gate[i], up[i], grad[i]);
        store_eight(TYPE, args.out + to, SIZE, count, products);
    }
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbGatedArgs args) {
    const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x, row = sgb_divide(index, &args.across);
    pdl_wait();
    if (row < args.rows)
        with_type(args.type,
                  [&](auto type) { run<type.value>(args, row, 8LL * (index - row * args.across.value)); });
}
