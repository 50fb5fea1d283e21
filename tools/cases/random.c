// The cases of the random numbers and of dropout.
#include "harness/table.h"

// The digest depends on this number, so a later distribution needs rows of its own.
enum { DISTRIBUTIONS = SGB_RANDOM_EXPONENTIAL + 1 };

static bool make(Case *c, Draw *draw) {
    static const char *const NAMES[] = {"uniform", "normal", "bernoulli", "integers", "exponential"};
    const int distribution = draw->index % DISTRIBUTIONS, lap = draw->index / DISTRIBUTIONS;
    const bool timed = draw->row->use == TIMED;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const int dtype = distribution == SGB_RANDOM_BERNOULLI  ? SGB_BOOL
                      : distribution == SGB_RANDOM_INTEGERS ? SGB_I64
                                                            : lap % 3;
    const int size = dtype == SGB_BOOL ? 1 : dtype == SGB_I64 ? 8 : sgb_type_size(dtype);
    SgbRandom *r = case_start(c, "random", &(SgbRandom){.distribution = distribution, .dtype = dtype});
    r->seed = random_bits(random);
    r->count = timed ? draw->shape.m * draw->shape.k : random_size(random, 13);
    r->p = (float)(lap % 9 + (distribution == SGB_RANDOM_EXPONENTIAL)) / 8;
    r->q = r->p + 1.5F;
    r->least = lap % 5 == 4 ? INT64_MIN : -lap;
    r->most = lap % 5 == 4 ? INT64_MAX : random_size(random, 40);
    case_describe(c, "%s, %d elements of type %d", NAMES[distribution], (int)r->count, dtype);
    case_output(c, "out", &r->out, r->count * size, lap % 2 * size);
    if (draw->row->option) {
        fill_bytes(c, case_input(c, "seed", &r->seed_address, 8, 0), 8, random_bits(random));
        if (lap % 4)
            fill_bytes(c, case_input(c, "positions", &r->positions, 8 * r->count, 0), 8 * r->count, 3);
    }
    c->label = (Label){NAMES[distribution], SGB_F32, SGB_TIER_SCALAR,       draw->shape.m,
                       draw->shape.k,       1,       .bytes = case_bytes(c)};
    return true;
}

static bool make_dropout(Case *c, Draw *draw) {
    const int dtype = draw->index % 3, size = sgb_type_size(dtype), offset = draw->index / 3 % 2;
    uint64_t *random = &draw->random;
    SgbDropout *d = case_start(c, "dropout", &(SgbDropout){.dtype = dtype});
    d->seed = random_bits(random);
    d->count = random_size(random, 13);
    d->keep = (float)random_between(random, 0, 10) / 10;
    d->scale = d->keep > 0 ? 1 / d->keep : 0;
    case_describe(c, "dropout of %d %s, keeping %g", (int)d->count, type_name(dtype), d->keep);
    fill_matrix(c, case_input(c, "x", &d->x, d->count * size, offset * size), dtype, 1, d->count, d->count,
                random_values(random), (uint64_t)draw->index);
    case_output(c, "out", &d->out, d->count * size, offset * size);
    case_output(c, "mask", &d->mask, d->count, offset);
    if (random_one_in(random, 4))
        fill_bytes(c, case_input(c, "seed", &d->seed_address, 8, 0), 8, random_bits(random));
    return true;
}

const Row random_rows[] = {
    {"random lengths", EACH_VARIANT, make, 30 * DISTRIBUTIONS, 41},
    {"positions and stored seeds", COMPARED, make, 12 * DISTRIBUTIONS, 21, .option = 1},
    {"dropout", COMPARED, make_dropout, 72, 13},
    {"digest", DIGESTED, make, 10 * DISTRIBUTIONS},
    {"random", TIMED, make, DISTRIBUTIONS, .shapes = (const Shape[]){{4096, 4096, 1}, {0}}},
    {NULL}};
