// Quantises activations of any alignment: x, or with SGB_ACTIVATION its gate. A warp stays within a row.
#include "common/runs.cuh"
#include "fp8/encoding.cuh"
#include "gated/args.h"

template <int FORMAT>
SGB_INLINE void encode(const SgbEncodingArgs &args, int64_t row, int column) {
    const int count = clamped((int64_t)args.to.k - column, RUN);
    const uint64_t offset = 2 * (row * args.pitch + column);
    ElementRun<FORMAT, RUN> x, up = {};
    x.load(args.from.x + offset, count);
    if constexpr (SGB_ACTIVATION != SGB_NOT_GATED) {
        float products[RUN];
        if (args.up)
            up.load(args.up + offset, count);
#pragma unroll
        for (int i = 0; i < RUN; i++)
            products[i] = sgb_activated(SGB_ACTIVATION, FORMAT, x[i]) * (args.up ? up[i] : 1.0F);
        if (args.from.out)
            store_run<FORMAT>(args.from.out + 2 * (row * args.to.k + column), products, count);
#pragma unroll
        for (int i = 0; i < RUN / 2; i++)
            x.chunks[0].words.at[i] = round_pair<FORMAT>(products[2 * i], products[2 * i + 1]);
    }
    CodedRun(x).write(args.to, row, column);
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbEncodingArgs args) {
    const uint32_t warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32,
                   row = sgb_divide(warp, &args.warps);
    const int column = (int)((warp - row * args.warps.value) * 32 + lane_index()) * RUN;
    if (args.leads)
        pdl_let_next_start();
    pdl_wait();
    if (row < (uint32_t)args.to.rows)
        with_format<SGB_TYPE_16>(args.from.type,
                                 [&](auto format) { encode<format.value>(args, row, column); });
}
