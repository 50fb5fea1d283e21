// Factors one panel, column by column. A block takes a matrix.
#include "arch/ptx.cuh"
#include "solve/args.h"

constexpr int THREADS = SGB_SOLVE_THREADS, WARPS = THREADS / 32, AT_ONCE = 4;

using Candidates = SgbPivot[WARPS];
static_assert(sizeof(Candidates) <= SGB_SHARED_BYTES);

SGB_INLINE int choose_row(const SgbSolveArgs &args, int64_t matrix, int j) {
    Candidates &candidates = shared_at<Candidates>(shared_start());
    SgbPivot best = sgb_find_pivot(&args, matrix, j, (int)threadIdx.x, THREADS);
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
        best = sgb_better_pivot(
            best, {__shfl_xor_sync(~0U, best.size, distance), __shfl_xor_sync(~0U, best.row, distance)});
    if (lane_index() == 0)
        candidates[threadIdx.x / 32] = best;
    __syncthreads();
#pragma unroll
    for (const SgbPivot &each : candidates)
        best = sgb_better_pivot(best, each);
    return best.row;
}

// Lanes go down the rows, and each warp takes a few of the columns.
SGB_INLINE void update(const SgbSolveArgs &args, int64_t matrix, int j) {
    static_assert(WARPS * AT_ONCE == SGB_SOLVE_PANEL);
#pragma unroll 1
    for (int row = j + 1 + (int)lane_index(); row < args.m; row += 32) {
        const int first = j + 1 + (int)threadIdx.x / 32, end = args.first + args.k;
        double values[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            values[i] =
                first + i * WARPS < end ? sgb_eliminated(&args, matrix, j, row, first + i * WARPS) : 0.0;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (first + i * WARPS < end)
                sgb_grid_set(&args.c, matrix, row, first + i * WARPS, values[i]);
    }
}

SGB_INLINE void factor_with_pivots(const SgbSolveArgs &args, int64_t matrix) {
#pragma unroll 1
    for (int j = args.first; j < args.first + args.k; j++) {
        const int chosen = choose_row(args, matrix, j);
        sgb_swap_rows(&args, matrix, j, chosen, (int)threadIdx.x, THREADS);
        __syncthreads();
        if (threadIdx.x == 0)
            sgb_settle_pivot(&args, matrix, j, chosen);
        __syncthreads();
        for (int row = j + 1 + (int)threadIdx.x; row < args.m; row += THREADS)
            sgb_divide_by_pivot(&args, matrix, j, row);
        __syncthreads();
        update(args, matrix, j);
        __syncthreads();
    }
}

// Cholesky's square fits in one warp's registers, with a row in each lane.
SGB_INLINE void factor_square(const SgbSolveArgs &args, int64_t matrix) {
    const int lane = (int)lane_index(), count = lane < args.k ? lane + 1 : 0;
    double own[SGB_SOLVE_PANEL];
#pragma unroll
    for (int j = 0; j < SGB_SOLVE_PANEL; j++)
        own[j] = j < count ? sgb_grid_get(&args.c, matrix, args.first + lane, args.first + j) : j == lane;
    int unusable = 0;
#pragma unroll
    for (int j = 0; j < SGB_SOLVE_PANEL; j++) {
        const double pivot = __shfl_sync(~0U, own[j], j), root = sqrt(pivot);
        unusable = unusable || j >= args.k || pivot > 0.0 ? unusable : args.first + j + 1;
        own[j] = lane == j ? root : (j < count ? own[j] : root) / root; // a zero would take the slow path
#pragma unroll
        for (int column = j + 1; column < SGB_SOLVE_PANEL; column++)
            own[column] = fma(-own[j], __shfl_sync(~0U, own[j], column), own[column]);
        if (j < count)
            sgb_grid_set(&args.c, matrix, args.first + lane, args.first + j, own[j]);
    }
    int32_t &info = global_at<int32_t>(args.info + 4 * matrix);
    if (lane == 0 && (args.first == 0 || info == 0))
        info = unusable;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbSolveArgs args) {
    pdl_wait();
#pragma unroll 1
    for (int64_t matrix = blockIdx.x; matrix < args.batch; matrix += gridDim.x)
        if (args.pivots)
            factor_with_pivots(args, matrix);
        else if (threadIdx.x < 32)
            factor_square(args, matrix);
}
