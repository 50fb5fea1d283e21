// Follows pieces.cu. A thread takes a tensor.
#include "accumulate/args.h"
#include "arch/ptx.cuh"

extern "C" __global__ void __launch_bounds__(256) SGB_KERNEL(const __grid_constant__ SgbAccumulateArgs args) {
    pdl_wait();
    sgb_settle_bound(&args, (int)threadIdx.x);
}
