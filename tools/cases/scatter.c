// The cases of the scatter.
#include "harness/table.h"

// Targets ascend from before the output to beyond it. Some have as many terms as a level holds, or one more.
static void fill_index(const SgbScatter *s, bool even, uint64_t random, int64_t *targets, int64_t *sources) {
    int64_t target = -2, left = 0;
    for (int64_t i = 0; i < s->count; i++, left--) {
        if (left == 0) {
            target += random_between(&random, 1, 2);
            left = even || random_one_in(&random, 2) ? random_between(&random, 1, 3)
                   : random_one_in(&random, 2)
                       ? random_size(&random, 12)
                       : (32 << 5 * random_one_in(&random, 3)) + random_between(&random, 0, 1);
        }
        targets[i] = target;
        sources[i] = random_between(&random, -1, s->count);
    }
}

// When it is timed, M rows of width K go to N.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbScatter *s = case_start(c, "scatter_add",
                               &(SgbScatter){.dtype = draw->index % 3, .out_dtype = draw->index / 3 % 3});
    s->count = timed ? draw->shape.m : random_size(random, 13);
    s->width = timed ? draw->shape.k : random_size(random, s->count > 100 ? 5 : 12);
    s->out_rows = timed ? draw->shape.n : random_size(random, 6);
    s->alpha = draw->index % 4 ? 1.0F : -0.3F;
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const int size = sgb_type_size(s->dtype), out_size = sgb_type_size(s->out_dtype), skew = draw->index % 2;
    case_describe(c, "%d x %d into %d rows, values %d", (int)s->count, (int)s->width, (int)s->out_rows,
                  values);
    fill_matrix(c, case_input(c, "x", &s->x, s->count * s->width * size, skew * size), s->dtype, s->count,
                s->width, s->width, values, 1);
    fill_matrix(c, case_output(c, "out", &s->out, s->out_rows * s->width * out_size, skew * out_size),
                s->out_dtype, s->out_rows, s->width, s->width, values, 2);
    int64_t *targets = case_input(c, "targets", &s->targets, 8 * s->count, 0),
            *sources = case_input(c, "sources", &s->sources, 8 * s->count, 0);
    if (!c->hollow)
        fill_index(s, timed, random_bits(random), targets, sources);
    c->label = (Label){"scatter_add", s->dtype,    SGB_TIER_SCALAR,       s->count,
                       s->width,      s->out_rows, .bytes = case_bytes(c)};
    return true;
}

const Row scatter_rows[] = {{"random targets", EACH_VARIANT, make, 270, 61},
                            {"digest", DIGESTED, make, 45},
                            {"scatter", TIMED, make, 1, .shapes = (const Shape[]){{8192, 4096, 8192}, {0}}},
                            {NULL}};
