// Writes R, or the identity that Q starts from. A thread owns one element.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "qr/reflector.h"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbQrArgs args) {
    pdl_wait();
    for_each_cell(args.batch, args.columns, args.rows, [&](int64_t matrix, int64_t column, int64_t row) {
        *sgb_real_at(&args.c, matrix, row, column) = sgb_start_element(&args, matrix, row, column);
    });
}
