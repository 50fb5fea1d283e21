// Finishes a 1-bit GEMM whose reduction was split, or is empty. A thread owns one element.
#include "arch/ptx.cuh"
#include "binary/args.h"
#include "common/cells.cuh"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbBinarySumArgs args) {
    const SgbSumArgs &parts = args.sum;
    pdl_wait();
    for_each_cell(1, parts.epilogue.m, parts.epilogue.n, [&](int64_t, int64_t row, int64_t column) {
        int32_t sum = 0;
#pragma unroll 8
        for (int64_t part = 0; part < parts.segments; part++)
            sum += global_at<const int32_t>(sgb_address(&parts.partials, part, row, column));
        sgb_store_sum(&parts.epilogue, &args.form, row, column, sum);
    });
}
