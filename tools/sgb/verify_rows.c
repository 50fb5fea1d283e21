// sgb verify's checks of the row operations.
#include <stdio.h>

#include "base/sizes.h"
#include "verify.h"

PLANNER(rows)
PLANNER(rows_backward)

enum { OPERATIONS = SGB_ROW_LOG_SOFTMAX + 1 };

typedef struct {
    Twin twin;
    Values values;
    uint64_t seed;
} Filler;

// Every buffer starts one element off its alignment.
static void *add(Filler *f, const char *name, uint64_t *field, int type, int64_t count, bool written) {
    const int size = sgb_type_size(type);
    void *first = (written ? twin_output : twin_input)(&f->twin, name, field, count * size, size);
    if (!written)
        fill_matrix(first, type, 1, count, 0, f->values, f->seed + (uint64_t)f->twin.count);
    return first;
}

// The seed also picks the other types and the optional parts.
static void check(Verifier *verifier, SgbRows r, bool backward, Values values, uint64_t seed) {
    Filler f = {{backward ? plan_rows_backward : plan_rows, &r}, values, seed};
    const bool reduces = r.operation <= SGB_ROW_MEAN, layer = r.operation == SGB_ROW_LAYER_NORM,
               norm = layer || r.operation == SGB_ROW_RMS_NORM;
    r.size = sizeof r;
    r.inner = reduces && !backward ? r.inner : 1;
    r.out_dtype = seed % 2 ? r.dtype : (int32_t)(seed / 2 % 3);
    r.parameter_dtype = (int32_t)(seed / 6 % 3);
    r.epsilon = 1e-5F;
    snprintf(f.twin.about, sizeof f.twin.about, "operation %d, %d x %d x %d %s, values %d", r.operation,
             (int)r.rows, (int)r.length, (int)r.inner, type_name(r.dtype), values);
    const int64_t all = r.rows * r.length * r.inner;
    if (!backward || !reduces) {
        const uint64_t x = (uintptr_t)add(&f, "x", &r.x, r.dtype, all, false);
        for (int64_t i = 0; backward && r.operation == SGB_ROW_LOG_SOFTMAX && i < all; i++) {
            const uint64_t logarithm = x + (uint64_t)(i * sgb_type_size(r.dtype));
            sgb_store(r.dtype, logarithm, -fabsf(sgb_load(r.dtype, logarithm)));
        }
    }
    if (backward)
        add(&f, "grad", &r.grad, r.dtype, reduces ? r.rows : all, false);
    add(&f, "out", &r.out, r.out_dtype, reduces && !backward ? r.rows * r.inner : all, true);
    if (norm && seed / 18 % 4)
        add(&f, "weight", &r.weight, r.parameter_dtype, r.length, false);
    if (layer && seed / 72 % 2)
        add(&f, "bias", backward ? &r.dbias : &r.bias, r.parameter_dtype, r.length, backward);
    if (norm && backward)
        add(&f, "dweight", &r.dweight, r.parameter_dtype, r.length, true);
    if (layer)
        add(&f, "mean", &r.mean, SGB_F32, r.rows, !backward);
    if (norm)
        add(&f, "rstd", &r.rstd, SGB_F32, r.rows, !backward);
    verify_twin(verifier, &f.twin);
}

void verify_rows(Verifier *verifier) {
    uint64_t *random = &verifier->random;
    for (int i = 0; i < 2 * OPERATIONS * 3 * 16; i++) {
        const int turn = i / (2 * OPERATIONS * 3);
        SgbRows r = {.operation = i % OPERATIONS, .dtype = i / OPERATIONS % 3};
        r.length = turn < 6    ? around(256, turn, random)
                   : turn < 10 ? 1025 + random_size(random, 13)
                               : random_size(random, 7);
        r.rows = random_size(random, turn < 10 ? 4 : 10);
        r.inner = turn % 2 ? 1 : 1 + random_size(random, 6);
        const Values values = random_values(random);
        check(verifier, r, i / (OPERATIONS * 3) % 2, values, random_bits(random));
    }
}

void digest_rows(Verifier *verifier) {
    for (int i = 0; i < 2 * OPERATIONS * 3 * VALUES_KINDS; i++) {
        const SgbRows r = {.rows = i % 5 ? 3 : 270,
                           .length = i % 5 ? 700 : 7,
                           .inner = 1 + i % 7 / 5,
                           .operation = i % OPERATIONS,
                           .dtype = i / OPERATIONS % 3};
        check(verifier, r, i / (OPERATIONS * 3) % 2, (Values)(i / (2 * OPERATIONS * 3)), 37 * (uint64_t)i);
    }
}
