// The cases of the weighted sums, the bags and the grids.
#include "gather/grids.h"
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

static bool make_bags(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbBags *b = case_start(c, "embedding_bag",
                            &(SgbBags){.reduction = draw->index % 3, .dtype = draw->index / 3 % 4});
    const int size = sgb_wide_size(b->dtype);
    const Values values = random_values(random);
    b->bags = 1 + random_size(random, 5);
    b->terms = random_size(random, 8);
    b->rows = 1 + random_size(random, 5);
    b->width = random_size(random, 9);
    b->padding = random_between(random, 0, b->rows - 1);
    b->has_padding = random_one_in(random, 2);
    b->has_last_offset = random_one_in(random, 2);
    case_describe(c, "%d terms in %d bags of %d, values %d", (int)b->terms, (int)b->bags, (int)b->width,
                  values);
    fill_wide(c, case_input(c, "table", &b->table, b->rows * b->width * size, 0), b->dtype,
              b->rows * b->width, values, random_bits(random));
    int64_t *index = case_input(c, "index", &b->index, 8 * b->terms, 0);
    int64_t *offsets = case_input(c, "offsets", &b->offsets, 8 * (b->bags + b->has_last_offset), 0);
    uint64_t own = random_bits(random);
    for (int64_t i = 0; i < b->terms && !c->hollow; i++)
        index[i] = random_between(&own, 0, b->rows - 1);
    for (int64_t i = 0; i < b->bags + b->has_last_offset && !c->hollow; i++)
        offsets[i] =
            i ? sgb_min(offsets[i - 1] + random_between(&own, 0, 2 * b->terms / b->bags), b->terms) : 0;
    if (b->reduction == SGB_BAG_SUM && random_one_in(random, 2))
        fill_wide(c, case_input(c, "weights", &b->weights, b->terms * size, 0), b->dtype, b->terms,
                  VALUES_ORDINARY, 7);
    if (b->reduction == SGB_BAG_MAX && !random_one_in(random, 4))
        case_output(c, "winners", &b->winners, 8 * b->bags * b->width, 0);
    case_output(c, "out", &b->out, b->bags * b->width * size, 0);
    return true;
}

enum { GRID_SORTS = 2 * 5 * 3 }; // passes, interpolations of each rank, and what lies outside

static bool make_grid(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const int backward = draw->index % 2, kind = draw->index / 2 % 5;
    SgbGridSample *g =
        case_start(c, backward ? "grid_sample_backward" : "grid_sample",
                   &(SgbGridSample){.interpolation = kind % 3, .outside = draw->index / 10 % 3});
    g->dtype = (int32_t)random_between(random, 0, SGB_F64);
    g->align_corners = random_one_in(random, 2);
    g->batch = random_between(random, 1, 3);
    g->channels = random_size(random, 4);
    g->points = 1 + random_size(random, 9);
    g->depth = kind < 3 ? 0 : random_between(random, 1, 4);
    g->height = random_between(random, 1, 9);
    g->width = random_between(random, 1, 20);
    const int size = sgb_wide_size(g->dtype), across = sgb_count_taps(g->interpolation);
    const int64_t inputs = g->batch * g->channels * sgb_max(g->depth, 1) * g->height * g->width,
                  results = g->batch * g->channels * g->points,
                  coordinates = g->batch * g->points * (g->depth ? 3 : 2),
                  taps = g->batch * g->points * across * across * (g->depth ? across : 1);
    const Values values = random_values(random), places = random_values(random);
    const int64_t wanted = random_between(random, 1, 3);
    case_describe(c, "%d points, interpolation %d, outside %d, values %d at %d", (int)g->points,
                  g->interpolation, g->outside, values, places);
    fill_wide(c, case_input(c, "x", &g->x, inputs * size, 0), g->dtype, inputs, values, 1);
    fill_wide(c, case_input(c, "grid", &g->grid, coordinates * size, 0), g->dtype, coordinates, places,
              random_bits(random));
    if (!backward)
        case_output(c, "out", &g->out, results * size, 0);
    if (backward && wanted & 1) {
        fill_wide(c, case_input(c, "grad", &g->grad, results * size, 0), g->dtype, results, values, 2);
        case_output(c, "dgrid", &g->dgrid, coordinates * size, 0);
    }
    if (backward && wanted & 2) {
        case_output(c, "targets", &g->targets, 8 * taps, 0);
        case_output(c, "weights", &g->weights, 8 * taps, 0);
    }
    return true;
}

const Row gather_rows[] = {
    {"random terms", COMPARED, make, 200, 33},
    {"bags", COMPARED, make_bags, 120, 25},
    {"grids", COMPARED, make_grid, 10 * GRID_SORTS, 43},
    {"digest of terms", DIGESTED, make, 25},
    {"digest of bags", DIGESTED, make_bags, 24},
    {"digest of grids", DIGESTED, make_grid, 2 * GRID_SORTS},
    {"gather", TIMED, make, 1, .shapes = (const Shape[]){{65536, 64, 1}, {1024, 64, 128}, {0}}},
    {NULL}};
