// The cases of the weighted sums of gathered rows.
#include "gather/args.h"
#include "harness/table.h"

// Some starts and sources lie outside their arrays, unless it is `tidy`.
static void fill_terms(Case *c, SgbGather *g, bool tidy, uint64_t random) {
    int64_t *starts = case_input(c, "starts", &g->starts, 8 * (g->out_length + 1), 0);
    int64_t *sources = case_input(c, "sources", &g->sources, 8 * g->terms, 0);
    for (int64_t i = 0; i <= g->out_length && !c->hollow; i++)
        starts[i] = i * g->terms / g->out_length + (tidy ? 0 : random_between(&random, -2, 2));
    for (int64_t i = 0; i < g->terms && !c->hollow; i++)
        sources[i] = tidy ? i * g->length / g->terms : random_between(&random, -2, g->length + 1);
}

// When it is timed, it doubles K in [M, K, N], with two terms for each result.
static bool make(Case *c, Draw *draw) {
    static const int TYPES[] = {SGB_F32, SGB_BF16, SGB_F16, SGB_F64, SGB_U8};
    const bool timed = draw->row->use == TIMED;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbGather *g =
        case_start(c, "gather_sum",
                   &(SgbGather){.dtype = TYPES[draw->index % 5], .out_dtype = TYPES[draw->index / 5 % 5]});
    g->rows = timed ? draw->shape.m : random_size(random, 5);
    g->length = timed ? draw->shape.k : random_size(random, 6);
    g->inner = timed                      ? draw->shape.n
               : random_one_in(random, 3) ? 1
                                          : 1 + random_size(random, g->rows > 4 ? 4 : 9);
    g->out_length = timed ? 2 * g->length : 1 + random_size(random, 7);
    g->terms = timed ? 2 * g->out_length : random_size(random, 9);
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const int64_t all = g->rows * g->length * g->inner;
    case_describe(c, "%d x %d x %d to %d, values %d", (int)g->rows, (int)g->length, (int)g->inner,
                  (int)g->out_length, values);
    void *x = case_input(c, "x", &g->x, all * sgb_wide_size(g->dtype), 0);
    if (g->dtype == SGB_U8)
        fill_bytes(c, x, all, (uint64_t)draw->index);
    else
        fill_wide(c, x, g->dtype, all, values, (uint64_t)draw->index);
    fill_terms(c, g, timed, random_bits(random));
    if (timed || !random_one_in(random, 4))
        fill_wide(c, case_input(c, "weights", &g->weights, 8 * g->terms, 0), SGB_F64, g->terms,
                  VALUES_ORDINARY, 7);
    case_output(c, "out", &g->out, g->rows * g->out_length * g->inner * sgb_wide_size(g->out_dtype), 0);
    c->label =
        (Label){"gather", SGB_F32, SGB_TIER_SCALAR, g->rows, g->length, g->inner, .bytes = case_bytes(c)};
    return true;
}

const Row gather_rows[] = {
    {"random terms", COMPARED, make, 200, 33},
    {"digest", DIGESTED, make, 25},
    {"gather", TIMED, make, 1, .shapes = (const Shape[]){{65536, 64, 1}, {1024, 64, 128}, {0}}},
    {NULL}};
