// The cases of the GEMM, the factors and the solves in f64.
#include "harness/table.h"
#include "solve/args.h"

typedef struct {
    int64_t batch, m, k, n;
    Values values;
    uint64_t random;
} Sizes;

static double *add_matrices(Case *c, const char *name, SgbDoubles *to, Sizes *s, int64_t rows,
                            int64_t columns) {
    const bool by_columns = random_one_in(&s->random, 2), shared = random_one_in(&s->random, 4);
    *to = (SgbDoubles){0, shared ? 0 : rows * columns, by_columns ? 1 : columns, by_columns ? rows : 1};
    const int64_t all = (shared ? 1 : s->batch) * rows * columns;
    double *first = case_input(c, name, &to->base, 8 * all, 0);
    fill_wide(c, first, SGB_F64, all, s->values, random_bits(&s->random));
    return first;
}

static double *add_results(Case *c, const char *name, const uint64_t *field, Sizes *s, int64_t count) {
    double *first = case_output(c, name, field, 8 * count, 0);
    fill_wide(c, first, SGB_F64, count, s->values, random_bits(&s->random));
    return first;
}

// That makes square matrices positive definite, and their triangles well conditioned.
static void raise_diagonals(const Case *c, double *first, int64_t matrices, int64_t side) {
    for (int64_t i = 0; i < matrices * side && !c->hollow; i++)
        first[i * side + i % side] += (double)side + 4;
}

static void make_product(Case *c, Sizes *s) {
    SgbWideProduct *p =
        case_start(c, "wide_product", &(SgbWideProduct){.batch = s->batch, .m = s->m, .k = s->k, .n = s->n});
    add_matrices(c, "a", &p->a, s, s->m, s->k);
    add_matrices(c, "b", &p->b, s, s->k, s->n);
    case_output(c, "out", &p->out, 8 * s->batch * s->m * s->n, 0);
}

static void make_factor(Case *c, Sizes *s, bool pivots) {
    SgbFactor *f =
        case_start(c, "factor", &(SgbFactor){.batch = s->batch, .m = s->m, .n = pivots ? s->n : s->m});
    double *first = add_results(c, "a", &f->a, s, f->batch * f->m * f->n);
    case_buffer(c, &f->a)->consumed = true;
    case_output(c, "info", &f->info, 4 * f->batch, 0);
    if (pivots)
        case_output(c, "pivots", &f->pivots, 4 * f->batch * sgb_min(f->m, f->n), 0);
    else // the last of several is left to fail
        raise_diagonals(c, first, sgb_max(f->batch - 1, 1), f->m);
}

static void make_triangular(Case *c, Sizes *s) {
    SgbTriangular *t =
        case_start(c, "solve_triangular", &(SgbTriangular){.batch = s->batch, .m = s->m, .n = s->n});
    t->upper = random_one_in(&s->random, 2);
    t->unit = random_one_in(&s->random, 3);
    double *first = add_matrices(c, "a", &t->a, s, s->m, s->m);
    raise_diagonals(c, first, t->a.batch_stride ? s->batch : 1, s->m);
    add_results(c, "b", &t->b, s, s->batch * s->m * s->n);
    case_buffer(c, &t->b)->consumed = true;
}

static bool make(Case *c, Draw *draw) {
    static const char *const NAMES[] = {"product", "cholesky", "lu", "triangular"};
    const int kind = draw->index % 4;
    Sizes s = {1,
               draw->shape.m,
               draw->shape.k,
               draw->shape.n,
               VALUES_ORDINARY,
               draw->row->use == DIGESTED ? (uint64_t)draw->index : draw->random};
    if (draw->row->use != TIMED) {
        int64_t *const sides[] = {&s.m, &s.k, &s.n};
        for (int i = 0; i < 3; i++) {
            const int tile = random_one_in(&s.random, 3) ? SGB_SOLVE_TILE : SGB_SOLVE_PANEL;
            *sides[i] = around(tile, (int)random_between(&s.random, 0, 5), &s.random);
        }
        s.batch = random_between(&s.random, 1, 3);
        s.values = random_values(&s.random);
    }
    if (kind == 0)
        make_product(c, &s);
    else if (kind == 3)
        make_triangular(c, &s);
    else
        make_factor(c, &s, kind == 2);
    case_describe(c, "%s, %d of %d, %d, %d, values %d", NAMES[kind], (int)s.batch, (int)s.m, (int)s.k,
                  (int)s.n, s.values);
    c->label = (Label){NAMES[kind], SGB_F64, SGB_TIER_SCALAR, s.m, s.k, s.n, .bytes = case_bytes(c)};
    return true;
}

const Row solve_rows[] = {{"random shapes", COMPARED, make, 240, 27},
                          {"digest", DIGESTED, make, 32},
                          {"solve", TIMED, make, 4, .shapes = (const Shape[]){{512, 512, 512}, {0}}},
                          {NULL}};
