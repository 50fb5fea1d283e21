// The GEMM in f64. A block takes a tile, and a thread 4 x 4 of its chains.
#include "arch/ptx.cuh"
#include "solve/args.h"

constexpr int TILE = SGB_SOLVE_TILE, DEPTH = 16, SIDE = 16, OWN = TILE / SIDE;

using Slice = double[DEPTH][TILE + 1];
struct Shared {
    Slice a, b;
};
static_assert(sizeof(Shared) <= SGB_SHARED_BYTES);

// A thread's share of a grid's rows from `top`, for one slice after another. Threads go along whichever
// elements lie together.
struct Stager {
    static constexpr int TURNS = DEPTH * TILE / SGB_SOLVE_THREADS;
    const bool by_rows;
    const int row, step, rows;
    const int64_t apart, next; // in bytes: between turns, and between slices
    uint64_t from;
    double values[TURNS];

    SGB_METHOD Stager(const SgbGrid &grid, int64_t matrix, int top, int all_rows)
        : by_rows(grid.row == 1), row((int)(by_rows ? threadIdx.x % TILE : threadIdx.x / DEPTH)),
          step((int)(by_rows ? threadIdx.x / TILE : threadIdx.x % DEPTH)), rows(all_rows - top),
          apart(8 * (by_rows ? grid.column * DEPTH : grid.row * TILE) / TURNS), next(8 * grid.column * DEPTH),
          from(sgb_grid_address(&grid, matrix, top + row, step)) {}

    SGB_METHOD int row_at(int turn) const { return row + (by_rows ? 0 : turn * TILE / TURNS); }
    SGB_METHOD int step_at(int turn) const { return step + (by_rows ? turn * DEPTH / TURNS : 0); }

    SGB_METHOD void fetch(int depth) {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            values[turn] = row_at(turn) < rows && step_at(turn) < depth
                               ? global_at<const double>(from + turn * apart)
                               : 0.0;
        from += next;
    }

    SGB_METHOD void stage(Slice &slice, bool negated) const {
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            slice[step_at(turn)][row_at(turn)] = negated ? -values[turn] : values[turn];
    }
};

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
    Stager a(args.a, matrix, top, args.m), b(transposed, matrix, left, args.n);
    a.fetch(args.k);
    b.fetch(args.k);
#pragma unroll 1
    for (int rest = args.k; rest > 0; rest -= DEPTH) {
        __syncthreads();
        a.stage(shared.a, args.subtracts);
        b.stage(shared.b, false);
        __syncthreads();
        a.fetch(rest - DEPTH);
        b.fetch(rest - DEPTH);
#pragma unroll 4
        for (int step = 0; step < sgb_min(rest, DEPTH); step++)
#pragma unroll
            for (int i = 0; i < OWN * OWN; i++)
                sums[i / OWN][i % OWN] = fma(shared.a[step][y + i / OWN * SIDE],
                                             shared.b[step][x + i % OWN * SIDE], sums[i / OWN][i % OWN]);
    }
    for_each_own([&](double sum, int row, int column) { sgb_grid_set(&args.c, matrix, row, column, sum); });
}

extern "C" __global__ void __launch_bounds__(SGB_SOLVE_THREADS, __CUDA_ARCH__ == 900 ? 2 : 1)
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
