// Finishes a split-K GEMM: total = beta C, then each segment in ascending
// order. With no segments it writes beta C. Any strides; a thread owns four columns of one row.
#include "common/cells.cuh"
#include "dense/epilogue.cuh"

SGB_INLINE void sum_four(const SgbSumArgs &args, int64_t matrix, int64_t row, int64_t column) {
    const SgbEpilogueArgs &e = args.epilogue;
    const int count = clamped(e.n - column, 4);
    Four totals = {};
#pragma unroll
    for (int j = 0; j < 4; j++)
        if (e.c.base && j < count)
            totals.at[j] = e.beta * sgb_load(e.c.type, sgb_address(&e.c, matrix, row, column + j));
    // The planner pads the rows of the partial results to whole groups of four.
    uint64_t from = sgb_address(&args.partials, matrix * args.segments, row, column);
#pragma unroll 4
    for (int64_t segment = 0; segment < args.segments; segment++, from += args.partials.batch) {
        const Four chains = global_at<const Four>(from);
#pragma unroll
        for (int j = 0; j < 4; j++)
            totals.at[j] = sgb_add_segment(e.alpha, chains.at[j], totals.at[j]);
    }
    if (e.by_fours && count == 4) {
        with_type(e.out.type, [&](auto type) {
            store_four<type.value>(sgb_address(&e.out, matrix, row, column), totals);
        });
        return;
    }
#pragma unroll
    for (int j = 0; j < 4; j++)
        if (j < count)
            sgb_store(e.out.type, sgb_address(&e.out, matrix, row, column + j), totals.at[j]);
}

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbSumArgs args) {
    pdl_wait();
    for_each_cell(
        args.batch, args.epilogue.m, (args.epilogue.n + 3) / 4,
        [&](int64_t matrix, int64_t row, int64_t group) { sum_four(args, matrix, row, group * 4); });
}
