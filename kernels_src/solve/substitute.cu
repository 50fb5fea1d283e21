// Forward substitution on a panel's triangle. A thread takes a column of the right side.
#include "arch/ptx.cuh"
#include "solve/args.h"

constexpr int PANEL = SGB_SOLVE_PANEL, THREADS = SGB_SUBSTITUTE_THREADS;

using Triangle = double[PANEL][PANEL];
static_assert(sizeof(Triangle) <= SGB_SHARED_BYTES);

SGB_INLINE void substitute(const SgbSolveArgs &args, int64_t matrix, int column) {
    Triangle &triangle = shared_at<Triangle>(shared_start());
    double rests[PANEL];
#pragma unroll
    for (int row = 0; row < PANEL; row++)
        rests[row] = row < args.m && column < args.n ? sgb_grid_get(&args.c, matrix, row, column) : 1.0;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < PANEL * PANEL; first += THREADS) {
        const int row = (first + (int)threadIdx.x) / PANEL, k = (int)threadIdx.x % PANEL;
        triangle[row][k] = k <= row && row < args.m ? sgb_grid_get(&args.a, matrix, row, k) : 0.0;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < PANEL; k++) {
        if (k >= args.m || column >= args.n)
            break;
        const double solved = args.unit ? rests[k] : rests[k] / triangle[k][k];
        sgb_grid_set(&args.c, matrix, k, column, solved);
#pragma unroll
        for (int row = k + 1; row < PANEL; row++)
            rests[row] = fma(-triangle[row][k], solved, rests[row]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) SGB_KERNEL(const __grid_constant__ SgbSolveArgs args) {
    const int across = ceil_div(args.n, THREADS);
    pdl_wait();
#pragma unroll 1
    for (int64_t part = blockIdx.x; part < args.batch * across; part += gridDim.x)
        substitute(args, part / across, (int)(part % across) * THREADS + (int)threadIdx.x);
}
