// The entry points of the GEMM, the factors and the solves in f64, and their checks.
#include "sgemm_bi/solve.h"

#include "ops/solve/solve.h"

static int32_t check_sizes(int64_t batch, int64_t m, int64_t k, int64_t n, SgbOutline *outline) {
    const int64_t sizes[] = {m, k, n};
    SGB_TRY(sgb_check_not_negative("batch", batch));
    for (int i = 0; i < 3; i++) {
        SGB_TRY(sgb_check_not_negative((const char *[]){"m", "k", "n"}[i], sizes[i]));
        if (sizes[i] > SGB_MAX_UNITS)
            return sgb_fail(SGB_ERR_UNCOVERED, "a matrix has a side of %" PRId64 ", beyond %d", sizes[i],
                            SGB_MAX_UNITS);
    }
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F64);
    return SGB_OK;
}

static int32_t read_matrices(const char *name, const SgbDoubles *given, const int64_t sizes[3], SgbGrid *grid,
                             SgbOutline *outline) {
    const int64_t strides[] = {given->batch_stride, given->row_stride, given->column_stride};
    int64_t span = 1;
    for (int i = 0; i < 3; i++) {
        SGB_TRY(sgb_check_not_negative("a stride", strides[i]));
        span = span && sizes[i] ? sgb_plus(span, sgb_times(sizes[i] - 1, strides[i])) : 0;
    }
    *grid = (SgbGrid){given->base, sizes[0] > 1 ? strides[0] : 0, sizes[1] > 1 ? strides[1] : 0,
                      sizes[2] > 1 ? strides[2] : 0};
    return sgb_reads(outline, sgb_matrix_region(name, given->base, 8, 1, span, 0));
}

static int32_t write_matrices(const char *name, const SgbSolveArgs *args, SgbOutline *outline) {
    return sgb_writes(outline,
                      sgb_matrix_region(name, args->c.base, 8, args->batch, args->c.batch, args->c.batch));
}

static int32_t check_product(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbWideProduct *p = descriptor;
    SgbSolveProblem *solve = problem;
    SGB_TRY(check_sizes(p->batch, p->m, p->k, p->n, outline));
    *solve = (SgbSolveProblem){{{p->out, p->m * p->n, p->n, 1},
                                .batch = p->batch,
                                .m = (int32_t)p->m,
                                .n = (int32_t)p->n,
                                .k = (int32_t)p->k},
                               SGB_MULTIPLY};
    SGB_TRY(read_matrices("a", &p->a, (int64_t[]){p->batch, p->m, p->k}, &solve->whole.a, outline));
    SGB_TRY(read_matrices("b", &p->b, (int64_t[]){p->batch, p->k, p->n}, &solve->whole.b, outline));
    return write_matrices("out", &solve->whole, outline);
}

// Steps grow with the side, so a call that would never end is refused.
static int32_t check_side(int64_t side) {
    const int longest = 1 << 17;
    return side > longest ? sgb_fail(SGB_ERR_UNCOVERED, "the triangle has a side of %" PRId64 ", beyond %d",
                                     side, longest)
                          : SGB_OK;
}

static int32_t check_factor(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbFactor *f = descriptor;
    SgbSolveProblem *solve = problem;
    const int64_t side = sgb_min(f->m, f->n);
    SGB_TRY(check_sizes(f->batch, f->m, 0, f->n, outline));
    SGB_TRY(check_side(side));
    if (!f->pivots && f->m != f->n && side && f->batch)
        return sgb_fail(SGB_ERR_INVALID_ARG, "a is %" PRId64 " x %" PRId64 ", which needs pivots", f->m,
                        f->n);
    *solve = (SgbSolveProblem){{{f->a, f->m * f->n, 1, f->m},
                                .pivots = f->pivots,
                                .info = f->info,
                                .batch = f->batch,
                                .m = (int32_t)f->m,
                                .n = (int32_t)f->n,
                                .k = (int32_t)side},
                               SGB_ELIMINATE};
    SGB_TRY(sgb_writes(outline, sgb_optional_vector("pivots", f->pivots, 4, sgb_times(f->batch, side))));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("info", f->info, 4, side > 0, f->batch, 0)));
    return write_matrices("a", &solve->whole, outline);
}

static int32_t check_triangular(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbTriangular *t = descriptor;
    SgbSolveProblem *solve = problem;
    SgbSolveArgs *args = &solve->whole;
    SGB_TRY(check_sizes(t->batch, t->m, 0, t->n, outline));
    SGB_TRY(check_side(t->m));
    SGB_TRY(sgb_check_choice("upper", t->upper, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_choice("unit", t->unit, 0, 1, "a truth value"));
    *solve = (SgbSolveProblem){{{t->b, t->m * t->n, t->n, 1},
                                .batch = t->batch,
                                .m = (int32_t)t->m,
                                .n = (int32_t)t->n,
                                .unit = t->unit},
                               SGB_SUBSTITUTE};
    SGB_TRY(read_matrices("a", &t->a, (int64_t[]){t->batch, t->m, t->m}, &args->a, outline));
    SGB_TRY(write_matrices("b", args, outline));
    if (t->upper && outline->has_work) { // it is a lower triangle from its far corner
        const int last = args->m - 1;
        args->a = (SgbGrid){sgb_grid_address(&args->a, 0, last, last), args->a.batch, -args->a.row,
                            -args->a.column};
        args->c = (SgbGrid){sgb_grid_address(&args->c, 0, last, 0), args->c.batch, -args->c.row, 1};
    }
    return SGB_OK;
}

SGB_DESCRIPTOR(SgbWideProduct, n, 0, .out = 1, .a.base = 1, .b.base = 1);
SGB_OPERATION(wide_product, SgbWideProduct, SgbSolveProblem, SGB_FAMILY_SOLVE, check_product, sgb_cpu_solve,
              NULL, sgb_emit_solve);

SGB_DESCRIPTOR(SgbFactor, n, 0, .a = 1, .pivots = 1, .info = 1);
SGB_OPERATION(factor, SgbFactor, SgbSolveProblem, SGB_FAMILY_SOLVE, check_factor, sgb_cpu_solve, NULL,
              sgb_emit_solve);

SGB_DESCRIPTOR(SgbTriangular, unit, 0, .b = 1, .a.base = 1);
SGB_OPERATION(solve_triangular, SgbTriangular, SgbSolveProblem, SGB_FAMILY_SOLVE, check_triangular,
              sgb_cpu_solve, NULL, sgb_emit_solve);

const SgbOp sgb_solve_op = {"solve", SGB_FAMILY_SOLVE, &sgb_solve_kernels,
                            (const SgbOperation *const[]){&wide_product_operation, &factor_operation,
                                                          &solve_triangular_operation, NULL}};
