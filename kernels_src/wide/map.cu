// Any function of the table. A thread takes an element.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "wide/args.h"
#include "wide/table.h"

SGB_INLINE double apply(int function, double a, double b, double c) {
#define SGB_APPLY(NAME, operands, value)                                                                     \
    case SGB_W_##NAME:                                                                                       \
        return sgb_wide_##NAME(a, b, c);
    switch (function) { SGB_WIDE_FUNCTIONS(SGB_APPLY) }
    return 0.0;
}

extern "C" __global__ void __launch_bounds__(256, 2) SGB_KERNEL(const __grid_constant__ SgbMapArgs args) {
    pdl_wait();
    for_each_cell(1, 1, args.count, [&](int64_t, int64_t, int64_t i) {
        const auto input = [&](int which) { return sgb_wide_input(&args.inputs[which], i); };
        sgb_store_wide(args.out_type, args.out, i, apply(args.function, input(0), input(1), input(2)));
    });
}
