// Forward substitution on a panel's triangle. A thread takes a column of the right side.
#include "arch/ptx.cuh"
#include "solve/args.h"

constexpr int PANEL = SGB_SOLVE_PANEL, THREADS = SGB_SUBSTITUTE_THREADS;

struct Shared {
    double triangle[PANEL][PANEL], solved[PANEL][THREADS];
};
static_assert(sizeof(Shared) <= SGB_SHARED_BYTES);

SGB_INLINE void substitute(const SgbSolveArgs &args, int64_t matrix, int column) {
    Shared &shared = shared_at<Shared>(shared_start());
    __syncthreads();
#pragma unroll 4
    for (int i = (int)threadIdx.x; i < PANEL * args.m; i += THREADS)
        if (i % PANEL <= i / PANEL)
            shared.triangle[i / PANEL][i % PANEL] = sgb_grid_get(&args.a, matrix, i / PANEL, i % PANEL);
    __syncthreads();
    if (column >= args.n)
        return;
#pragma unroll 4
    for (int row = 0; row < args.m; row++)
        shared.solved[row][threadIdx.x] = sgb_grid_get(&args.c, matrix, row, column);
#pragma unroll 1
    for (int row = 0; row < args.m; row++) {
        double rest = shared.solved[row][threadIdx.x];
#pragma unroll 4
        for (int k = 0; k < row; k++)
            rest = fma(-shared.triangle[row][k], shared.solved[k][threadIdx.x], rest);
        rest = args.unit ? rest : rest / shared.triangle[row][row];
        shared.solved[row][threadIdx.x] = rest;
        sgb_grid_set(&args.c, matrix, row, column, rest);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) SGB_KERNEL(const __grid_constant__ SgbSolveArgs args) {
    const int across = ceil_div(args.n, THREADS);
    pdl_wait();
#pragma unroll 1
    for (int64_t part = blockIdx.x; part < args.batch * across; part += gridDim.x)
        substitute(args, part / across, (int)(part % across) * THREADS + (int)threadIdx.x);
}
