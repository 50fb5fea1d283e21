// One pass of sampling at a grid's points. A thread takes a point, and in the forward pass a few channels.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "gather/grids.h"

extern "C" __global__ void __launch_bounds__(256, 2) SGB_KERNEL(const __grid_constant__ SgbGridArgs args) {
    const int64_t groups = SGB_BACKWARD ? 1 : (args.channels + SGB_GRID_CHANNELS - 1) / SGB_GRID_CHANNELS;
    pdl_wait();
    for_each_cell(groups, args.batch, args.points, [&](int64_t group, int64_t image, int64_t number) {
        if (SGB_BACKWARD)
            sgb_differentiate_point(&args, image, number);
        else
            sgb_sample_point(&args, image, group, number);
    });
}
