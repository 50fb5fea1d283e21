// Products of complex numbers. A thread takes one.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "wide/args.h"

extern "C" __global__ void __launch_bounds__(256, 2) SGB_KERNEL(const __grid_constant__ SgbComplexArgs args) {
    pdl_wait();
    for_each_cell(1, 1, args.count,
                  [&](int64_t, int64_t, int64_t i) { sgb_multiply_complex(&args, args.type, i); });
}
