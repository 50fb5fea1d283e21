// The cases of the running sum.
#include "harness/table.h"

// When it is timed, it is on [M, K, N].
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbScan *s =
        case_start(c, "cumsum", &(SgbScan){.dtype = draw->index % 3, .out_dtype = draw->index / 3 % 3});
    s->length = timed ? draw->shape.k
                      : around(16 << 4 * (draw->index / 9 % 3), (int)random_between(random, 0, 5), random);
    s->rows = timed ? draw->shape.m : random_size(random, 2);
    s->inner = timed             ? draw->shape.n
               : draw->index % 2 ? 1
                                 : 1 + random_size(random, s->length > 1000 ? 2 : 6);
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const int64_t all = s->rows * s->length * s->inner;
    case_describe(c, "%d x %d x %d, values %d", (int)s->rows, (int)s->length, (int)s->inner, values);
    fill_matrix(c, case_input(c, "x", &s->x, all * sgb_type_size(s->dtype), 0), s->dtype, 1, all, 0, values,
                (uint64_t)draw->index);
    case_output(c, "out", &s->out, all * sgb_type_size(s->out_dtype), 0);
    c->label =
        (Label){"cumsum", s->dtype, SGB_TIER_SCALAR, s->rows, s->length, s->inner, .bytes = case_bytes(c)};
    return true;
}

const Row scan_rows[] = {{"random shapes", COMPARED, make, 162, 29},
                         {"digest", DIGESTED, make, 27},
                         {"scan", TIMED, make, 1, .shapes = (const Shape[]){{256, 32000, 1}, {0}}},
                         {NULL}};
