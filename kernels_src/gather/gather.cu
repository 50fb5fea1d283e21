// Weighted sums of gathered rows. A thread takes an element, in several rows.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "gather/args.h"

constexpr int ROWS = SGB_GATHER_ROWS;

SGB_INLINE void sum_terms(const SgbGatherArgs &args, int64_t row, int64_t cell) {
    const int64_t place = args.inner == 1 ? cell : cell / args.inner, column = cell - place * args.inner;
    const int64_t end = sgb_first_term(&args, place + 1);
    const int rows = clamped(args.rows - row, ROWS);
    double sums[ROWS] = {};
#pragma unroll 1
    for (int64_t term = sgb_first_term(&args, place); term < end; term++) {
        const int64_t source = sgb_term_source(&args, term);
        const double weight = sgb_term_weight(&args, term);
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            const int64_t at = ((row + i) * args.length + source) * args.inner + column;
            if (source >= 0 && i < rows)
                sums[i] = fma(weight, sgb_load_wide(args.type, args.x, at), sums[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++)
        if (i < rows)
            sgb_store_wide(args.out_type, args.out, (row + i) * args.out_length * args.inner + cell, sums[i]);
}

extern "C" __global__ void __launch_bounds__(256, 2) SGB_KERNEL(const __grid_constant__ SgbGatherArgs args) {
    pdl_wait();
    for_each_cell(1, (args.rows + ROWS - 1) / ROWS, args.out_length * args.inner,
                  [&](int64_t, int64_t group, int64_t cell) { sum_terms(args, group * ROWS, cell); });
}
