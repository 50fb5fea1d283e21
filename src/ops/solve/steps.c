// Cuts factors and solves into panels. Each element still takes its terms in ascending order, so the panels'
// width changes no bit.
#include "ops/solve/solve.h"

static SgbGrid from(SgbGrid grid, int row, int column) {
    grid.base = sgb_grid_address(&grid, 0, row, column);
    return grid;
}

static SgbGrid transposed(SgbGrid grid) {
    return (SgbGrid){grid.base, grid.batch, grid.column, grid.row};
}

typedef struct {
    SgbSolveStep *step;
    void *runner;
    int64_t batch;
} Taker;

static void take(const Taker *taker, int kind, SgbSolveArgs args) {
    args.batch = taker->batch;
    if (args.m > 0 && args.n > 0)
        taker->step(taker->runner, kind, &args);
}

static void solve_panel(const Taker *taker, const SgbSolveArgs *whole, int first, int end) {
    const SgbGrid solved = from(whole->c, first, 0);
    take(taker, SGB_SUBSTITUTE,
         (SgbSolveArgs){solved, from(whole->a, first, first), .m = end - first, .n = whole->n,
                        .unit = whole->unit});
    take(taker, SGB_MULTIPLY,
         (SgbSolveArgs){from(whole->c, end, 0), from(whole->a, end, first), solved, .m = whole->m - end,
                        .n = whole->n, .k = end - first, .subtracts = 1});
}

// Cholesky's upper factor is its lower one, transposed.
static void factor_panel(const Taker *taker, const SgbSolveArgs *whole, int first, int end) {
    const bool pivots = whole->pivots != 0;
    const SgbGrid below = from(whole->c, end, first),
                  beside = pivots ? from(whole->c, first, end) : transposed(below);
    SgbSolveArgs panel = *whole;
    panel.first = first;
    panel.k = end - first;
    take(taker, SGB_ELIMINATE, panel);
    take(taker, SGB_SUBSTITUTE,
         (SgbSolveArgs){beside, from(whole->c, first, first), .m = panel.k, .n = whole->n - end,
                        .unit = pivots});
    take(taker, SGB_MULTIPLY,
         (SgbSolveArgs){from(whole->c, end, end), below, beside, .m = whole->m - end, .n = whole->n - end,
                        .k = panel.k, .subtracts = 1, .lower = !pivots});
}

void sgb_solve_in_steps(const SgbSolveProblem *problem, SgbSolveStep *step, void *runner) {
    const SgbSolveArgs *whole = &problem->whole;
    const Taker taker = {step, runner, whole->batch};
    const bool factors = problem->kind == SGB_ELIMINATE;
    const int side = factors ? whole->k : whole->m;
    if (problem->kind == SGB_MULTIPLY)
        take(&taker, SGB_MULTIPLY, *whole);
    else
        for (int first = 0; first < side; first += SGB_SOLVE_PANEL)
            (factors ? factor_panel : solve_panel)(&taker, whole, first,
                                                   (int)sgb_min(first + SGB_SOLVE_PANEL, side));
}
