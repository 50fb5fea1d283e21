// Weighted sums of many terms. A warp takes a result: its lanes fetch the terms, and all follow the one
// chain.
#include "arch/ptx.cuh"
#include "gather/args.h"

constexpr int AT_ONCE = 4; // terms that a lane has in flight

extern "C" __global__ void __launch_bounds__(32) SGB_KERNEL(const __grid_constant__ SgbGatherArgs args) {
    const int64_t column = blockIdx.x % args.inner, place = blockIdx.x / args.inner % args.out_length,
                  row = blockIdx.x / args.inner / args.out_length;
    pdl_wait();
    const int64_t end = sgb_first_term(&args, place + 1);
    double sum = 0.0;
#pragma unroll 1
    for (int64_t first = sgb_first_term(&args, place); first < end; first += 32L * AT_ONCE) {
        int64_t sources[AT_ONCE];
        double weights[AT_ONCE], values[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int64_t term = first + 32L * i + lane_index();
            sources[i] = term < end ? sgb_term_source(&args, term) : -1;
            weights[i] = sgb_term_weight(&args, sgb_min(term, end - 1));
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) { // a term that is left out adds -0, which changes no bit
            const int64_t at = (row * args.length + sources[i]) * args.inner + column;
            values[i] = sources[i] < 0 ? -0.0 : sgb_load_wide(args.type, args.x, at);
            weights[i] = sources[i] < 0 ? 1.0 : weights[i];
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
#pragma unroll 8
            for (int lane = 0; lane < 32; lane++)
                sum = fma(__shfl_sync(~0U, weights[i], lane), __shfl_sync(~0U, values[i], lane), sum);
    }
    if (lane_index() == 0)
        sgb_store_wide(args.out_type, args.out, blockIdx.x, sum);
}
