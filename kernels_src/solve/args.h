// The steps that make up the GEMM, the factors and the solves in f64. The host and the device both compile
// this file.
#ifndef SGB_KERNELS_SOLVE_ARGS_H
#define SGB_KERNELS_SOLVE_ARGS_H

#include "common/doubles.h"

// The steps, which are also the slots of their kernels.
//   MULTIPLY:   c[m, n] is a[m, k] b[k, n], or loses that.
//   SUBSTITUTE: c[m, n] becomes the solution for the lower triangle a[m, m], where m is at most a panel.
//   ELIMINATE:  the panel of c[m, n] that starts at (first, first) and has k columns is factored.
enum { SGB_MULTIPLY, SGB_SUBSTITUTE, SGB_ELIMINATE, SGB_SOLVE_STEPS };

enum { SGB_SOLVE_PANEL = 32, SGB_SOLVE_TILE = 64, SGB_SOLVE_THREADS = 256, SGB_SUBSTITUTE_THREADS = 64 };

// Strides count elements, and may be negative.
typedef struct {
    uint64_t base;
    int64_t batch, row, column;
} SgbGrid;

typedef struct {
    SgbGrid c, a, b;
    uint64_t pivots, info;
    int64_t batch;
    int32_t m, n, k, first;
    int32_t subtracts, lower; // with `lower`, only c's lower triangle is changed
    int32_t unit;
} SgbSolveArgs;

SGB_INLINE uint64_t sgb_grid_address(const SgbGrid *grid, int64_t matrix, int row, int column) {
    return grid->base + 8 * (uint64_t)(matrix * grid->batch + row * grid->row + column * grid->column);
}

SGB_INLINE double sgb_grid_get(const SgbGrid *grid, int64_t matrix, int row, int column) {
    return sgb_load_wide(SGB_TYPE_F64, sgb_grid_address(grid, matrix, row, column), 0);
}

SGB_INLINE void sgb_grid_set(const SgbGrid *grid, int64_t matrix, int row, int column, double value) {
    sgb_store_wide(SGB_TYPE_F64, sgb_grid_address(grid, matrix, row, column), 0, value);
}

// The first of the largest magnitudes wins, and a NaN never does.
typedef struct {
    double size;
    int32_t row;
} SgbPivot;

SGB_INLINE SgbPivot sgb_better_pivot(SgbPivot best, SgbPivot other) {
    return other.size > best.size || (other.size == best.size && other.row < best.row) ? other : best;
}

// Of column j's rows j + `offset`, and every `step`-th from there.
SGB_INLINE SgbPivot sgb_find_pivot(const SgbSolveArgs *args, int64_t matrix, int j, int offset, int step) {
    SgbPivot best = {-1.0, j};
    for (int row = j + offset; row < args->m; row += step) {
        const SgbPivot own = {fabs(sgb_grid_get(&args->c, matrix, row, j)), row};
        best = sgb_better_pivot(best, own);
    }
    return best;
}

// In column `offset`, and every `step`-th from there.
SGB_INLINE void sgb_swap_rows(const SgbSolveArgs *args, int64_t matrix, int j, int other, int offset,
                              int step) {
    for (int column = offset; column < args->n && other != j; column += step) {
        const double kept = sgb_grid_get(&args->c, matrix, j, column);
        sgb_grid_set(&args->c, matrix, j, column, sgb_grid_get(&args->c, matrix, other, column));
        sgb_grid_set(&args->c, matrix, other, column, kept);
    }
}

// Makes the diagonal's element final, and records its row and whether it is usable.
SGB_INLINE void sgb_settle_pivot(const SgbSolveArgs *args, int64_t matrix, int j, int row) {
    int32_t *info = (int32_t *)sgb_pointer(args->info) + matrix;
    const double pivot = sgb_grid_get(&args->c, matrix, j, j);
    if (j == 0 || *info == 0)
        *info = (args->pivots ? pivot != 0.0 : pivot > 0.0) ? 0 : j + 1;
    if (args->pivots)
        ((int32_t *)sgb_pointer(args->pivots))[matrix * (args->m < args->n ? args->m : args->n) + j] =
            row + 1;
    else
        sgb_grid_set(&args->c, matrix, j, j, sqrt(pivot));
}

SGB_INLINE void sgb_divide_by_pivot(const SgbSolveArgs *args, int64_t matrix, int j, int row) {
    const double pivot = sgb_grid_get(&args->c, matrix, j, j);
    if (pivot != 0.0 || !args->pivots)
        sgb_grid_set(&args->c, matrix, row, j, sgb_grid_get(&args->c, matrix, row, j) / pivot);
}

// Takes column j's term from an element of the panel.
SGB_INLINE double sgb_eliminated(const SgbSolveArgs *args, int64_t matrix, int j, int row, int column) {
    const double factor =
        args->pivots ? sgb_grid_get(&args->c, matrix, j, column) : sgb_grid_get(&args->c, matrix, column, j);
    return fma(-sgb_grid_get(&args->c, matrix, row, j), factor, sgb_grid_get(&args->c, matrix, row, column));
}

#endif
