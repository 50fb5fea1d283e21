// Folds a fused norm's partial sums into its parameters' gradients. blockDim.y threads share a run of
// columns.
#include "fused_rows/args.h"
#include "rows/tree.cuh"

extern "C" __global__ void __launch_bounds__(SGB_THREADS)
    SGB_KERNEL(const __grid_constant__ SgbFinishArgs args) {
    const int column = 8 * (int)(blockIdx.x * blockDim.x + threadIdx.x);
    const uint64_t out = args.dparameters[blockIdx.y], partials = args.partials[blockIdx.y];
    Floats sums;
    pdl_wait();
    if (!out)
        return;
    fold_own(
        false, args.depth, sums,
        [&](int run) {
            const int64_t row = (int64_t)run * blockDim.y + threadIdx.y;
            Eight<> fetched;
            fetched.load<WHOLE_RUN>(SGB_TYPE_F32, partials + 4 * (row * args.length + column), 4,
                                    row < args.count ? args.length - column : 0);
            return fetched;
        },
        [&](int, const Eight<> &fetched, Pair pair) {
            Floats terms;
            fetched.widen(SGB_TYPE_F32, terms);
            pair.take(8, terms);
        });
    fold_threads(false, sums, threadIdx.y, blockDim.y, 1, blockDim.x);
#pragma unroll
    for (float &sum : sums)
        sum += 0.0F;
    if (threadIdx.y == 0 && column < args.length)
        store_eight<WHOLE_RUN>(args.type, out + 2 * column, 2, 8, sums);
}
