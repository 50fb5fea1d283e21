// Copies weights whose rows do not start on 16 bytes. A thread takes eight codes.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "common/runs.cuh"
#include "fp8/args.h"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbPaddingArgs args) {
    const int pitch = sgb_code_pitch(args.k);
    pdl_wait();
    for_each_cell(1, args.rows, pitch / 8, [&](int64_t, int64_t row, int64_t cell) {
        global_at<uint64_t>(args.to + row * pitch + 8 * cell) =
            load_bytes<uint64_t>(args.from + row * args.k + 8 * cell, clamped(args.k - 8 * cell, 8));
    });
}
