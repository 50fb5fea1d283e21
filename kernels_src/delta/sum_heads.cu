// Adds up the shares that a group's heads have in the gradients of their q and k.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "delta/args.h"

template <Layout LAYOUT, int WORDS>
SGB_INLINE void sum_run(const SgbDeltaArgs &args, int of_k, int64_t row, int column) {
    const SgbView shares = sgb_partials(&args, of_k);
    const int size = sgb_type_size(args.type), count = args.key_dim - column;
    Floats sums = {};
#pragma unroll 1
    for (int first = 0; first < args.group; first += 2) {
        Eight<WORDS> runs[2];
#pragma unroll
        for (int n = 0; n < 2; n++)
            runs[n].template load<LAYOUT>(
                args.type, sgb_address(&shares, 0, 0, row * args.group + first + n) + column * size, size,
                first + n < args.group ? count : 0);
#pragma unroll
        for (const auto &run : runs) {
            Floats terms;
            run.widen(args.type, terms);
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums[i] += terms[i];
        }
    }
    store_eight(args.type, (of_k ? args.dk : args.dq) + row * shares.column + column * size, size, count,
                sums);
}

extern "C" __global__ void __launch_bounds__(256, 4) SGB_KERNEL(const __grid_constant__ SgbDeltaArgs args) {
    const uint32_t runs = ceil_div(args.key_dim, 8), rows_in_block = 256 / runs;
    const int64_t row = (int64_t)blockIdx.x * rows_in_block + threadIdx.x / runs;
    const int column = 8 * (int)(threadIdx.x % runs);
    pdl_wait();
    if (threadIdx.x >= rows_in_block * runs ||
        row >= (int64_t)args.sequences.tokens * (args.heads / args.group))
        return;
    if (args.type != SGB_TYPE_F32 && args.key_dim % 8 == 0)
        sum_run<WHOLE_RUN, 4>(args, (int)blockIdx.y, row, column);
    else
        sum_run<SPREAD_RUN, 8>(args, (int)blockIdx.y, row, column);
}
