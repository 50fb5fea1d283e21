// The cases of a row's entropy.
#include <math.h>

#include "harness/table.h"

// When it is timed, it has M rows and a vocabulary of K. Any logarithm that keeps the exponentials in range
// will do.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const int64_t rows = timed ? draw->shape.m : 1 + random_size(random, 2);
    const int64_t unit = draw->index % 2 ? 8 : 1;
    const int64_t vocabulary = timed ? draw->shape.k : sgb_round_up(1 + random_size(random, 14), unit);
    const int dtype = timed ? SGB_BF16 : draw->index / 2 % 3, size = sgb_type_size(dtype);
    SgbEntropy *e = case_start(
        c, "entropy",
        &(SgbEntropy){.rows = rows, vocabulary, dtype, timed || random_one_in(random, 2) ? 1.0F : 0.7F});
    case_describe(c, "%d x %d %s", (int)rows, (int)vocabulary, type_name(dtype));
    char *logits =
        case_input(c, "logits", &e->logits, rows * vocabulary * size, unit == 1 && !timed ? size : 0);
    float *statistics = case_input(c, "statistics", &e->statistics, 8 * rows, 0);
    if (timed)
        fill_quickly(c, logits, dtype, rows * vocabulary, 0);
    else
        fill_matrix(c, logits, dtype, rows, vocabulary, vocabulary, random_values(random),
                    (uint64_t)vocabulary);
    for (int64_t row = 0; row < rows && !c->hollow; row++) {
        float largest = -INFINITY;
        for (int64_t i = 0; i < vocabulary; i++) {
            const float x = sgb_load(dtype, (uintptr_t)(logits + (row * vocabulary + i) * size));
            largest = x > largest ? x : largest;
        }
        statistics[2 * row] = largest / e->temperature;
        statistics[2 * row + 1] = (float)random_between(random, 0, 999) / 100;
    }
    case_output(c, "out", &e->out, 12 * rows, 0);
    case_output(c, "likeliest", &e->likeliest, 8 * rows, 0);
    c->label = (Label){"entropy", dtype, SGB_TIER_SCALAR, rows, vocabulary, 1, .bytes = case_bytes(c)};
    return true;
}

const Row entropy_rows[] = {{"random rows", EACH_VARIANT, make, 96, 24},
                            {"digest", DIGESTED, make, 36},
                            {"entropy", TIMED, make, 1, .shapes = (const Shape[]){{1024, 151936, 1}, {0}}},
                            {NULL}};
