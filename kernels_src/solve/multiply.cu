// The GEMM in f64. A block takes a tile, and a thread 4 x 4 of its chains.
#include "arch/ptx.cuh"
#include "solve/args.h"

constexpr int TILE = SGB_SOLVE_TILE, DEPTH = 16, SIDE = 16, OWN = TILE / SIDE;

using Slice = double[DEPTH][TILE + 1];
struct Shared {
    Slice a, b;
};
static_assert(sizeof(Shared) <= SGB_SHARED_BYTES);

// The grid's rows from `top`, and its columns from `k`. Threads go along whichever lie together.
SGB_INLINE void stage(Slice &slice, const SgbGrid &grid, int64_t matrix, int top, int rows, int k,
                      int depth) {
#pragma unroll
    for (int turn = 0; turn < DEPTH * TILE / SGB_SOLVE_THREADS; turn++) {
        const int i = turn * SGB_SOLVE_THREADS + (int)threadIdx.x;
        const int row = grid.row == 1 ? i % TILE : i / DEPTH, step = grid.row == 1 ? i / TILE : i % DEPTH;
        slice[step][row] =
            top + row < rows && step < depth ? sgb_grid_get(&grid, matrix, top + row, k + step) : 0.0;
    }
}

SGB_INLINE void multiply(const SgbSolveArgs &args, int64_t matrix, int top, int left) {
    Shared &shared = shared_at<Shared>(shared_start());
    const int fast = (int)threadIdx.x % SIDE, slow = (int)threadIdx.x / SIDE;
    const int y = args.c.row == 1 ? fast : slow, x = args.c.row == 1 ? slow : fast;
    const SgbGrid transposed = {args.b.base, args.b.batch, args.b.column, args.b.row};
    double sums[OWN][OWN] = {};
    const auto for_each_own = [&](auto body) {
#pragma unroll
        for (int i = 0; i < OWN * OWN; i++) {
            const int row = top + y + i / OWN * SIDE, column = left + x + i % OWN * SIDE;
            if (row < args.m && column < args.n && !(args.lower && column > row))
                body(sums[i / OWN][i % OWN], row, column);
        }
    };
    if (args.subtracts)
        for_each_own(
            [&](double &sum, int row, int column) { sum = sgb_grid_get(&args.c, matrix, row, column); });
#pragma unroll 1
    for (int k = 0; k < args.k; k += DEPTH) {
        const int depth = sgb_min(args.k - k, DEPTH);
        __syncthreads();
        stage(shared.a, args.a, matrix, top, args.m, k, depth);
        stage(shared.b, transposed, matrix, left, args.n, k, depth);
        __syncthreads();
#pragma unroll 2
        for (int step = 0; step < depth; step++)
#pragma unroll
            for (int i = 0; i < OWN; i++) {
                const double a = shared.a[step][y + i * SIDE], factor = args.subtracts ? -a : a;
#pragma unroll
                for (int j = 0; j < OWN; j++)
                    sums[i][j] = fma(factor, shared.b[step][x + j * SIDE], sums[i][j]);
            }
    }
    for_each_own([&](double sum, int row, int column) { sgb_grid_set(&args.c, matrix, row, column, sum); });
}

extern "C" __global__ void __launch_bounds__(SGB_SOLVE_THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbSolveArgs args) {
    const int64_t down = ceil_div(args.m, TILE), tiles = down * ceil_div(args.n, TILE);
    pdl_wait();
#pragma unroll 1
    for (int64_t tile = blockIdx.x; tile < args.batch * tiles; tile += gridDim.x) {
        const int top = (int)(tile % down) * TILE, left = (int)(tile % tiles / down) * TILE;
        if (!args.lower || left <= top)
            multiply(args, tile / tiles, top, left);
    }
}
