// The cases of the gated RMS norm.
#include "harness/table.h"

enum { SORTS = 2 * 2 * 3 }; // passes, orders and types

// When it is timed, it is on M rows of N groups of K.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED, backward = draw->index % 2,
               aligned = timed || draw->index / SORTS % 2;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbGatedNorm *n = case_start(c, backward ? "gated_norm_backward" : "gated_norm",
                                 &(SgbGatedNorm){.epsilon = 1e-6F,
                                                 .gate_first = draw->index / 2 % 2,
                                                 .dtype = (1 + draw->index / 4) % 3});
    n->rows = timed ? draw->shape.m : 1 + random_size(random, 5);
    n->groups = timed ? draw->shape.n : 1 + random_size(random, 2);
    n->width = timed ? draw->shape.k : sgb_round_up(1 + random_size(random, 10), aligned ? 8 : 1);
    n->shared_weight = timed || random_one_in(random, 2);
    n->parameter_dtype = timed ? n->dtype : (int32_t)random_between(random, 0, 2);
    const int64_t length = n->groups * n->width;
    n->ld_gate = length + (timed ? 0 : random_between(random, 0, 2) * (aligned ? 8 : 1));
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const struct {
        const char *name;
        const uint64_t *field;
        int64_t rows, length, pitch;
        int type;
        bool used, written;
    } parts[] = {{"x", &n->x, n->rows, length, length, n->dtype, true},
                 {"gate", &n->gate, n->rows, length, n->ld_gate, n->dtype, true},
                 {"weight", &n->weight, 1, n->shared_weight ? n->width : length, 0, n->parameter_dtype, true},
                 {"dout", &n->dout, n->rows, length, length, n->dtype, backward},
                 {"out", &n->out, n->rows, length, length, n->dtype, !backward, true},
                 {"dx", &n->dx, n->rows, length, length, n->dtype, backward, true},
                 {"dgate", &n->dgate, n->rows, length, length, n->dtype, backward, true},
                 {"shares", &n->shares, sgb_ceil_div(n->rows, SGB_GATED_NORM_PIECE), length, length, SGB_F32,
                  backward, true}};
    case_describe(c, "gate first %d, %d rows of %d x %d %s, values %d", n->gate_first, (int)n->rows,
                  (int)n->groups, (int)n->width, type_name(n->dtype), values);
    for (size_t i = 0; i < SGB_COUNT(parts); i++) {
        const int size = sgb_type_size(parts[i].type);
        if (!parts[i].used)
            continue;
        void *first = (parts[i].written ? case_output : case_input)(
            c, parts[i].name, parts[i].field,
            span_bytes(parts[i].rows, parts[i].length, parts[i].pitch, size), aligned ? 0 : size);
        if (!parts[i].written && timed)
            fill_quickly(c, first, parts[i].type, parts[i].rows * parts[i].length, i);
        else if (!parts[i].written)
            fill_matrix(c, first, parts[i].type, parts[i].rows, parts[i].length, parts[i].pitch, values, i);
    }
    c->label = (Label){backward ? "gated_norm_bwd" : "gated_norm",
                       n->dtype,
                       SGB_TIER_SCALAR,
                       n->rows,
                       n->width,
                       n->groups,
                       .bytes = case_bytes(c)};
    return true;
}

const Row gated_norm_rows[] = {
    {"random shapes", EACH_VARIANT, make, 16 * SORTS, 53},
    {"digest", DIGESTED, make, 4 * SORTS},
    {"gated_norm", TIMED, make, 2, .shapes = (const Shape[]){{8192, 128, 32}, {0}}},
    {NULL}};
