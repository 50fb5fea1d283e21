// One pass of one gated activation. A thread takes two runs of eight elements.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "gated/args.h"

constexpr int RUNS = SGB_GATED_RUNS;

// One past the last has a count of 0.
template <int TYPE, Layout LAYOUT>
struct Run {
    static constexpr int SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2;
    const SgbGatedArgs &args;
    int count;
    int64_t from, dense; // in the arrays that have the pitch, and in the others
    Eight<2 * SIZE> gates, ups, grads;

    SGB_METHOD Run(const SgbGatedArgs &given, int own) : args(given) {
        const uint32_t index = (blockIdx.x * RUNS + own) * blockDim.x + threadIdx.x,
                       row = sgb_divide(index, &args.across);
        const int64_t column = 8LL * (index - row * args.across.value);
        count = row >= args.rows ? 0 : LAYOUT == WHOLE_RUN ? 8 : clamped(args.length - column, 8);
        from = (row * args.pitch + column) * SIZE, dense = (row * args.length + column) * SIZE;
        gates.template load<LAYOUT>(TYPE, args.gate + from, SIZE, count);
        ups.template load<LAYOUT>(TYPE, args.up + from, SIZE, args.up ? count : 0);
        if (SGB_BACKWARD)
            grads.template load<LAYOUT>(TYPE, args.grad + dense, SIZE, count);
    }

    SGB_METHOD void store_products(uint64_t to, const Floats &a, const Floats &b) const {
        Floats products;
#pragma unroll
        for (int i = 0; i < 8; i++)
            products[i] = a[i] * b[i];
        store_eight<LAYOUT>(TYPE, to, SIZE, count, products);
    }

    // The activation is computed beside its slope, so that they share their sigmoid.
    template <bool WITH_ACTIVATION>
    SGB_METHOD void finish() const {
        Floats gate, up = {1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F, 1.0F}, grad, activated, dgate;
        if (count == 0)
            return;
        gates.widen(TYPE, gate);
        if (args.up)
            ups.widen(TYPE, up);
        if (SGB_BACKWARD)
            grads.widen(TYPE, grad);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            activated[i] = WITH_ACTIVATION ? sgb_activated(SGB_ACTIVATION, TYPE, gate[i]) : 0.0F;
            dgate[i] = SGB_BACKWARD ? sgb_gate_gradient(SGB_ACTIVATION, TYPE, gate[i], up[i], grad[i]) : 0.0F;
        }
        if (SGB_BACKWARD)
            store_eight<LAYOUT>(TYPE, args.out + from, SIZE, count, dgate);
        if (SGB_BACKWARD && WITH_ACTIVATION && args.up)
            store_products(args.dup + from, activated, grad);
        if (const uint64_t out = SGB_BACKWARD ? args.activated : args.out; WITH_ACTIVATION && out)
            store_products(out + dense, activated, up);
    }
};

template <bool WITH_ACTIVATION>
SGB_INLINE void run_whole(const SgbGatedArgs &args) {
    const Run<SGB_TYPE_BF16, WHOLE_RUN> runs[RUNS] = {{args, 0}, {args, 1}};
#pragma unroll
    for (const auto &run : runs)
        run.template finish<WITH_ACTIVATION>();
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbGatedArgs args) {
    const uint64_t addresses = args.out | args.gate | args.up | args.grad | args.dup | args.activated;
    const bool whole = (addresses | 2 * (args.length | args.pitch)) % 16 == 0 && args.type == SGB_TYPE_BF16;
    pdl_wait();
    if (whole && SGB_BACKWARD && !args.up && !args.activated)
        run_whole<!SGB_BACKWARD>(args);
    else if (whole)
        run_whole<true>(args);
#pragma unroll 1
    for (int own = 0; !whole && own < RUNS; own++)
        with_type(args.type, [&](auto type) { Run<type.value, ANY_RUN>(args, own).template finish<true>(); });
}
