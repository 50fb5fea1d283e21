// A copy. A thread takes a run of eight elements.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "common/eights.cuh"
#include "common/elementary.h"
#include "copy/args.h"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbCopyArgs args) {
    pdl_wait();
    for_each_cell(1, args.rows, (args.length + 7) / 8, [&](int64_t, int64_t row, int64_t run) {
        const int count = clamped(args.length - 8 * run, 8);
        const uint64_t from = sgb_copied_from(&args, row, 8 * run);
        Floats values;
        load_eight(args.type, from, sgb_type_size(args.type), from ? count : 0, values);
#pragma unroll
        for (float &value : values) {
            value = from ? value : args.value;
            value = value != value ? SGB_NAN : value;
        }
        store_eight(args.out_type, sgb_copied_to(&args, row, 8 * run), sgb_type_size(args.out_type), count,
                    values);
    });
}
