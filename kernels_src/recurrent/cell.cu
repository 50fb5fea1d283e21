// Either pass of a recurrent cell's gates. A thread takes a unit.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "recurrent/args.h"

SGB_INLINE void run(const SgbCellArgs &args, int64_t row, int64_t column) {
    SgbUnit in;
#pragma unroll
    for (int i = 0; i < SGB_CELL_VALUES; i++)
        in.at[i] = args.sources[i]
                       ? sgb_load(args.type, args.sources[i] + sgb_unit_offset(&args, i, row, column))
                       : -0.0F;
    const SgbUnit unit = sgb_cell_unit(args.cell, args.type, &in);
#pragma unroll
    for (int i = 0; i < SGB_CELL_VALUES; i++)
        if (args.targets[i]) // some functions pass a NaN on as it is
            sgb_store(args.type, args.targets[i] + sgb_unit_offset(&args, i, row, column),
                      unit.at[i] != unit.at[i] ? SGB_NAN : unit.at[i]);
}

extern "C" __global__ void __launch_bounds__(256, 2) SGB_KERNEL(const __grid_constant__ SgbCellArgs args) {
    pdl_wait();
    for_each_cell(1, args.rows, args.width,
                  [&](int64_t, int64_t row, int64_t column) { run(args, row, column); });
}
