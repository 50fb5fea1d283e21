// The cases of the sums of gradients.
#include "harness/table.h"

// Sums of every length and sign, some next to a tie of a 16-bit type. A few bounds are at the limit.
static void fill_state(const SgbAccumulate *a, int64_t total, uint64_t random, uint64_t *sums,
                       int64_t *bounds) {
    for (int64_t i = 0; i < total; i++) {
        const uint64_t bits = random_bits(&random);
        const uint64_t sum = (bits & 1 ? bits : bits >> 52 << 52) >> (1 + bits / 2 % 63);
        sums[i] = (bits & 2 ? sum : -sum) + (uint64_t)random_between(&random, -1, 1);
    }
    for (int64_t i = 0; i < a->tensors; i++) {
        bounds[2 * i] = random_one_in(&random, 4) ? INT32_MAX + random_between(&random, -1, 1) : i;
        bounds[2 * i + 1] = 0;
    }
}

// When it is timed, it is on one tensor of M x K elements.
static bool make(Case *c, Draw *draw) {
    static const float RESOLUTIONS[] = {0x1p-44F, 0x1p-44F, 0x1p-61F, 0x1p-126F, 0x1p-8F, 0x1p64F, 0x1p-30F};
    const bool timed = draw->row->use == TIMED, finishes = draw->index % 2;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbAccumulate *a = case_start(c, finishes ? "accumulate_finish" : "accumulate",
                                  &(SgbAccumulate){.resolution = RESOLUTIONS[draw->index / 2 % 7]});
    a->tensors = timed ? 1 : (int32_t)random_between(random, 1, SGB_ACCUMULATE_TENSORS);
    int64_t total = 0;
    for (int i = 0; i < a->tensors; total += a->counts[i++]) {
        a->dtypes[i] = (draw->index / 2 + i) % 3;
        a->counts[i] = timed ? draw->shape.m * draw->shape.k : random_size(random, 13);
        const int size = sgb_type_size(a->dtypes[i]);
        const Values values = timed ? VALUES_ORDINARY : random_values(random);
        if (!a->counts[i] || (i && random_one_in(random, 5)))
            continue;
        void *first = (finishes ? case_output : case_input)(c, "a gradient", &a->grads[i],
                                                            a->counts[i] * size, i % 2 * size);
        fill_matrix(c, first, a->dtypes[i], !finishes, a->counts[i], 0, values, (uint64_t)i);
    }
    case_describe(c, "%d tensors, %d elements, resolution %a", a->tensors, (int)total, a->resolution);
    uint64_t *sums = case_output(c, "sums", &a->sums, 8 * total, 0);
    int64_t *bounds = case_output(c, "bounds", &a->bounds, 16L * a->tensors, 0);
    if (!c->hollow)
        fill_state(a, total, random_bits(random), sums, bounds);
    c->label = (Label){finishes ? "finish" : "accumulate",
                       a->dtypes[0],
                       SGB_TIER_SCALAR,
                       draw->shape.m,
                       draw->shape.k,
                       1,
                       .bytes = case_bytes(c) + 8.0 * (double)total};
    return true;
}

const Row accumulate_rows[] = {
    {"random tensors", EACH_VARIANT, make, 168, 43},
    {"digest", DIGESTED, make, 42},
    {"accumulate", TIMED, make, 4, .shapes = (const Shape[]){{8192, 4096, 1}, {0}}},
    {NULL}};
