// The cases of Adam's step.
#include "harness/table.h"

// When it is timed, it is on M x K elements.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED, decoupled = draw->index % 2;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbAdam *a = case_start(c, "adam",
                            &(SgbAdam){.dtype = draw->index % 3,
                                       .grad_factor = draw->index % 5 == 4 ? -1.0F : 1.0F,
                                       .weight_decay = decoupled ? 0.0F : 0.1F,
                                       .shrink = decoupled ? 0.99F : 1.0F,
                                       .mean_weight = draw->index % 7 == 6 ? 0.7F : 0.1F,
                                       .beta2 = 0.95F,
                                       .square_weight = 0.05F,
                                       .correction = 0.6F,
                                       .epsilon = 1e-8F,
                                       .step_size = 0.02F});
    a->count = timed ? draw->shape.m * draw->shape.k : random_size(random, 14);
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const int size = sgb_type_size(a->dtype), skew = draw->index / 6 % 2 * size;
    const uint64_t *const fields[] = {&a->grad, &a->parameter, &a->mean, &a->square, &a->peak};
    static const char *const NAMES[] = {"grad", "parameter", "mean", "square", "peak"};
    case_describe(c, "%d elements, values %d", (int)a->count, values);
    for (int i = 0; i < 4 + (draw->index % 4 == 3); i++) {
        unsigned char *first = (i ? case_output : case_input)(c, NAMES[i], fields[i], a->count * size, skew);
        fill_matrix(c, first, a->dtype, 1, a->count, 0, values, (uint64_t)i);
        for (int64_t j = 1; i >= 3 && !c->hollow && j <= a->count; j++)
            first[j * size - 1] &= 0x7F; // squares have no sign
    }
    c->label = (Label){
        "adam", a->dtype, SGB_TIER_SCALAR, draw->shape.m, draw->shape.k, 1, .bytes = case_bytes(c) * 7 / 4};
    return true;
}

const Row adam_rows[] = {{"random lengths", EACH_VARIANT, make, 120, 25},
                         {"digest", DIGESTED, make, 36},
                         {"adam", TIMED, make, 1, .shapes = (const Shape[]){{4096, 4096, 1}, {0}}},
                         {NULL}};
