// A step of Adam. A thread takes a run of eight elements.
#include "adam/step.h"
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "common/eights.cuh"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbAdamArgs args) {
    const int size = sgb_type_size(args.type);
    pdl_wait();
    for_each_cell(1, 1, (args.count + 7) / 8, [&](int64_t, int64_t, int64_t run) {
        const int count = clamped(args.count - 8 * run, 8);
        Eight<> loaded[SGB_ADAM_ARRAYS] = {};
        Floats values[SGB_ADAM_ARRAYS];
#pragma unroll
        for (int j = 0; j < SGB_ADAM_ARRAYS; j++)
            if (args.arrays[j])
                loaded[j].load(args.type, args.arrays[j] + 8 * run * size, size, count);
#pragma unroll
        for (int j = 0; j < SGB_ADAM_ARRAYS; j++)
            loaded[j].widen(args.type, values[j]);
#pragma unroll
        for (int i = 0; i < 8; i++)
            sgb_adam_step(&args, values[SGB_ADAM_GRAD][i], &values[SGB_ADAM_PARAMETER][i],
                          &values[SGB_ADAM_MEAN][i], &values[SGB_ADAM_SQUARE][i], &values[SGB_ADAM_PEAK][i]);
#pragma unroll
        for (int j = SGB_ADAM_PARAMETER; j < SGB_ADAM_ARRAYS; j++) {
#pragma unroll
            for (float &value : values[j])
                value = value != value ? SGB_NAN : value;
            if (args.arrays[j])
                store_eight(args.type, args.arrays[j] + 8 * run * size, size, count, values[j]);
        }
    });
}
