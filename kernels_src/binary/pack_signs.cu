// Packs the sign bits of values of any type and alignment. A thread writes one word.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "common/runs.cuh"
#include "quantized/codes.h"

extern "C" __global__ void __launch_bounds__(256, 4) SGB_KERNEL(const __grid_constant__ SgbCodingArgs args) {
    const SgbCodes &matrix = args.matrix;
    pdl_wait();
    for_each_cell(1, matrix.rows, (matrix.columns + 31) / 32, [&](int64_t, int64_t row, int64_t cell) {
        uint32_t word = 0;
        const auto pack = [&](auto run) {
            run.load(sgb_address(&args.values, 0, row, 32 * cell), clamped(matrix.columns - 32 * cell, 32));
#pragma unroll
            for (int i = 0; i < 32; i++)
                word |= run.sign_bit(i) << (31 - i);
        };
        if (args.values.type == SGB_TYPE_F32)
            pack(ElementRun<SGB_TYPE_F32, 32>());
        else
            pack(ElementRun<SGB_TYPE_16, 32>());
        global_at<uint32_t>(matrix.codes + row * matrix.pitch + 4 * cell) = word;
    });
}
