// The three kinds of step on a CPU.
#include "cpu/runs.h"
#include "ops/solve/solve.h"

enum { ROWS = SGB_SOLVE_TILE, COLUMNS = 32, DEPTH = 64 }; // of a task's tile, and of the terms that it packs

typedef double Lanes[COLUMNS];

// Columns past the last are zeros.
static inline void load_rows(const SgbGrid *grid, int64_t matrix, int top, int rows, int left, int columns,
                             Lanes *to) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < COLUMNS; j++)
            to[i][j] = j < columns ? sgb_grid_get(grid, matrix, top + i, left + j) : 0.0;
}

// Continues a row's chains with `depth` terms.
static inline void add_terms(const SgbGrid *a, int64_t matrix, int row, int k, int depth, double sign,
                             Lanes *b, double *restrict sums) {
    SGB_CPU_ALIGNED Lanes own;
    memcpy(own, sums, sizeof own);
    for (int step = 0; step < depth; step++) {
        const double factor = sign * sgb_grid_get(a, matrix, row, k + step);
        for (int j = 0; j < COLUMNS; j++)
            own[j] = fma(factor, b[step][j], own[j]);
    }
    memcpy(sums, own, sizeof own);
}

static void multiply(const void *problem, int64_t task) {
    const SgbSolveArgs args = *(const SgbSolveArgs *)problem;
    const int64_t down = sgb_ceil_div(args.m, ROWS), tiles = down * sgb_ceil_div(args.n, COLUMNS),
                  matrix = task / tiles;
    const int top = (int)(task % down) * ROWS, left = (int)(task % tiles / down) * COLUMNS;
    const int rows = (int)sgb_min(args.m - top, ROWS), columns = (int)sgb_min(args.n - left, COLUMNS);
    SGB_CPU_ALIGNED Lanes sums[ROWS], b[DEPTH];
    if (args.lower && left >= top + rows)
        return;
    load_rows(&args.c, matrix, top, rows, left, args.subtracts ? columns : 0, sums);
    for (int k = 0; k < args.k; k += DEPTH) {
        const int depth = (int)sgb_min(args.k - k, DEPTH);
        load_rows(&args.b, matrix, k, depth, left, columns, b);
        for (int i = 0; i < rows; i++)
            add_terms(&args.a, matrix, top + i, k, depth, args.subtracts ? -1.0 : 1.0, b, sums[i]);
    }
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns && !(args.lower && left + j > top + i); j++)
            sgb_grid_set(&args.c, matrix, top + i, left + j, sums[i][j]);
}

static void substitute(const void *problem, int64_t task) {
    const SgbSolveArgs args = *(const SgbSolveArgs *)problem;
    const int64_t across = sgb_ceil_div(args.n, COLUMNS), matrix = task / across;
    const int left = (int)(task % across) * COLUMNS, columns = (int)sgb_min(args.n - left, COLUMNS);
    SGB_CPU_ALIGNED Lanes solved[SGB_SOLVE_PANEL];
    load_rows(&args.c, matrix, 0, args.m, left, columns, solved);
    for (int row = 0; row < args.m; row++) {
        const double diagonal = args.unit ? 1.0 : sgb_grid_get(&args.a, matrix, row, row);
        add_terms(&args.a, matrix, row, 0, row, -1.0, solved, solved[row]);
        for (int j = 0; j < columns; j++) {
            solved[row][j] /= diagonal;
            sgb_grid_set(&args.c, matrix, row, left + j, solved[row][j]);
        }
    }
}

static void eliminate(const void *problem, int64_t matrix) {
    const SgbSolveArgs args = *(const SgbSolveArgs *)problem;
    const int end = args.pivots ? args.m : args.first + args.k; // Cholesky's panel is only a square
    for (int j = args.first; j < args.first + args.k; j++) {
        const int chosen = args.pivots ? sgb_find_pivot(&args, matrix, j, 0, 1).row : j;
        sgb_swap_rows(&args, matrix, j, chosen, 0, 1);
        sgb_settle_pivot(&args, matrix, j, chosen);
        for (int row = j + 1; row < end; row++)
            sgb_divide_by_pivot(&args, matrix, j, row);
        for (int column = j + 1; column < args.first + args.k; column++)
            for (int row = args.pivots ? j + 1 : column; row < end; row++)
                sgb_grid_set(&args.c, matrix, row, column, sgb_eliminated(&args, matrix, j, row, column));
    }
}

SGB_FUSED_TASK(multiply)
SGB_FUSED_TASK(substitute)
SGB_FUSED_TASK(eliminate)

static void run_step(void *runner, int kind, const SgbSolveArgs *args) {
    const SgbCpu *cpu = runner;
    const int64_t columns = args->batch * sgb_ceil_div(args->n, COLUMNS), rows = sgb_min(args->m, ROWS);
    if (kind == SGB_MULTIPLY)
        sgb_cpu_for(cpu, columns * sgb_ceil_div(args->m, ROWS), 4 * rows * (args->k + 16LL),
                    multiply_for(cpu), args);
    else if (kind == SGB_SUBSTITUTE)
        sgb_cpu_for(cpu, columns, 4 * rows * (rows + 16), substitute_for(cpu), args);
    else
        sgb_cpu_for(cpu, args->batch, (int64_t)args->m * args->k * args->k, eliminate_for(cpu), args);
}

int32_t sgb_cpu_solve(const SgbCpu *cpu, const void *problem) {
    SgbCpu own = *cpu;
    sgb_solve_in_steps(problem, run_step, &own);
    return SGB_OK;
}
