// The cases of the copy.
#include "harness/table.h"

enum { CAST, LOOKUP, FILL, FORMS };

// When it is timed, it is on M rows of K.
static bool make(Case *c, Draw *draw) {
    static const char *const NAMES[FORMS] = {"cast", "lookup", "fill"};
    const bool timed = draw->row->use == TIMED;
    const int form = draw->index % FORMS, gap = draw->index / 27 % 2;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbCopy *d = case_start(c, "copy",
                            &(SgbCopy){.dtype = draw->index / 9 % 3,
                                       .out_dtype = (draw->index / 3 + 1) % 3,
                                       .value = draw->index % 5 == 4 ? -NAN : 0.1F});
    d->rows = timed ? draw->shape.m : random_size(random, 6);
    d->length = timed ? draw->shape.k : random_size(random, 11);
    d->x_rows = form == FILL ? 0 : timed ? d->rows : 1 + random_size(random, 7);
    d->ldout = d->length + gap;
    d->ldx = d->length + 3L * gap;
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const int size = sgb_type_size(d->dtype), out_size = sgb_type_size(d->out_dtype);
    case_describe(c, "%s, %d x %d from %d rows, values %d", NAMES[form], (int)d->rows, (int)d->length,
                  (int)d->x_rows, values);
    case_output(c, "out", &d->out, span_bytes(d->rows, d->length, d->ldout, out_size), gap * out_size);
    if (form != FILL)
        fill_matrix(c, case_input(c, "x", &d->x, span_bytes(d->x_rows, d->length, d->ldx, size), gap * size),
                    d->dtype, d->x_rows, d->length, d->ldx, values, 1);
    int64_t *indices = form == LOOKUP ? case_input(c, "indices", &d->indices, 8 * d->rows, 0) : NULL;
    for (int64_t i = 0; form == LOOKUP && !c->hollow && i < d->rows; i++)
        indices[i] = random_between(random, -1, d->x_rows);
    c->label = (Label){NAMES[form], d->dtype, SGB_TIER_SCALAR, d->rows, d->length, 1, .bytes = case_bytes(c)};
    return true;
}

const Row copy_rows[] = {{"random shapes", EACH_VARIANT, make, 216, 55},
                         {"digest", DIGESTED, make, 54},
                         {"copy", TIMED, make, FORMS, .shapes = (const Shape[]){{8192, 4096, 1}, {0}}},
                         {NULL}};
