// Sums the weighted results of each row's experts. A thread takes one column. It follows the experts' two
// launches, so only their results must be waited for.
#include "arch/ptx.cuh"
#include "decoding/experts.h"

template <int FORMAT>
SGB_INLINE void mix(const SgbMixArgs &args) {
    const int row = (int)blockIdx.y, column = (int)(blockIdx.x * SGB_MIXING_THREADS + threadIdx.x);
    const int choice = sgb_min((int)lane_index(), args.top_k - 1), read = sgb_min(column, args.k - 1);
    const int64_t first = (int64_t)row * args.top_k, place = (int64_t)row * args.k + read;
    see_earlier_kernels();
    const int own = sgb_result_of(&args, row, choice);
    const float weight = sgb_row_value(args.weight_type, args.weights, first + choice, 0.0F);
    const float residual = sgb_row_value(FORMAT, args.residual, place, 0.0F);
    float terms[SGB_MOST_CHOSEN];
    pdl_wait();
#pragma unroll
    for (int i = 0; i < SGB_MOST_CHOSEN; i++) {
        const int result = __shfl_sync(~0U, own, i);
        terms[i] = sgb_row_value(FORMAT, i < args.top_k && result >= 0 ? args.results : 0,
                                 (first + result) * args.k + read, 0.0F);
    }
#pragma unroll
    for (int i = 0; i < SGB_MOST_CHOSEN; i++)
        terms[i] = i < args.top_k ? sgb_weighted(&args, FORMAT, terms[i], __shfl_sync(~0U, weight, i)) : 0.0F;
    if (column < args.k)
        sgb_store(FORMAT, args.out + 2 * place, sgb_mixed(&args, FORMAT, terms, residual));
}

extern "C" __global__ void __launch_bounds__(SGB_MIXING_THREADS)
    SGB_KERNEL(const __grid_constant__ SgbMixArgs args) {
    with_format<SGB_TYPE_16>(args.type, [&](auto format) { mix<format.value>(args); });
}
