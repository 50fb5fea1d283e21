// The dense GEMM on the scalar tier. dense/fma_tile.cuh says what it takes.
#include "dense/fma_tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbGemmArgs args) {
    run_fma_tile(args);
}
