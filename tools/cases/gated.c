// The cases of the gated activations.
#include "harness/table.h"

enum { SORTS = 4 * 2 * 3 }; // activations, passes and types

// When it is timed, it is on M rows of length K.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED, backward = draw->index % 2;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbGated *g =
        case_start(c, backward ? "gated_backward" : "gated",
                   &(SgbGated){.activation = draw->index / 2 % 4, .dtype = (1 + draw->index / 8) % 3});
    const bool aligned = timed || draw->index / SORTS % 2, has_up = timed || !random_one_in(random, 4);
    g->rows = timed ? draw->shape.m : random_size(random, 4);
    g->length = timed ? draw->shape.k : sgb_round_up(random_size(random, 10), aligned ? 8 : 1);
    g->ld = g->length + (timed ? 0 : random_between(random, 0, 2) * (aligned ? 8 : 1));
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const int size = sgb_type_size(g->dtype);
    const struct {
        const char *name;
        const uint64_t *field;
        int64_t pitch;
        bool used, written;
    } parts[] = {{"gate", &g->gate, g->ld, true},
                 {"up", &g->up, g->ld, has_up},
                 {"grad", &g->grad, g->length, backward},
                 {"out", &g->out, g->length, !backward, true},
                 {"dgate", &g->dgate, g->ld, backward, true},
                 {"dup", &g->dup, g->ld, backward && has_up, true},
                 {"activated", &g->activated, g->length,
                  backward && draw->row->use == EACH_VARIANT && g->rows % 2, true}};
    case_describe(c, "activation %d, %d x %d %s, values %d", g->activation, (int)g->rows, (int)g->length,
                  type_name(g->dtype), values);
    for (size_t i = 0; i < SGB_COUNT(parts); i++) {
        if (!parts[i].used)
            continue;
        void *first = (parts[i].written ? case_output : case_input)(
            c, parts[i].name, parts[i].field, span_bytes(g->rows, g->length, parts[i].pitch, size),
            aligned ? 0 : size);
        if (!parts[i].written && timed)
            fill_quickly(c, first, g->dtype, g->rows * g->length, i);
        else if (!parts[i].written)
            fill_matrix(c, first, g->dtype, g->rows, g->length, parts[i].pitch, values, i);
    }
    c->label = (Label){backward ? "swiglu_bwd" : "swiglu",
                       g->dtype,
                       SGB_TIER_SCALAR,
                       g->rows,
                       g->length,
                       1,
                       .bytes = case_bytes(c)};
    return true;
}

const Row gated_rows[] = {{"random shapes", EACH_VARIANT, make, 12 * SORTS, 53},
                          {"digest", DIGESTED, make, 4 * SORTS},
                          {"gated", TIMED, make, 2, .shapes = (const Shape[]){{8192, 3072, 1}, {0}}},
                          {NULL}};
