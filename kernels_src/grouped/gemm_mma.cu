// The grouped GEMM on the tensor-core tier. dense/mma_tile.cuh says what it takes.
#include "dense/mma_tile.cuh"
#include "grouped/tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbGroupedArgs args) {
    run_mma_tile(args);
}
