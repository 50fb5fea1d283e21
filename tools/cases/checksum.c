// The cases of checksums.
#include "harness/table.h"

// When it is timed, it is on one array of M x K words.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbChecksum *s = case_start(c, "checksum", &(SgbChecksum){0});
    s->arrays = timed ? 1 : random_between(random, 1, SGB_CHECKSUM_ARRAYS);
    for (int i = 0; i < s->arrays; i++) {
        s->counts[i] = timed ? draw->shape.m * draw->shape.k : random_size(random, 15);
        s->firsts[i] = (int64_t)(random_bits(random) >> (1 + draw->index % 63));
        if (!s->counts[i])
            continue;
        uint32_t *words = case_input(c, "words", &s->words[i], 4 * s->counts[i], i % 2 * 4);
        uint64_t state = (uint64_t)i;
        for (int64_t j = 0; j < s->counts[i] && !c->hollow; j++)
            words[j] = (uint32_t)random_bits(&state);
    }
    case_describe(c, "%d arrays", (int)s->arrays);
    uint64_t *sums = case_output(c, "sums", &s->sums, 8 * s->arrays, 0);
    for (int i = 0; i < s->arrays && !c->hollow; i++)
        sums[i] = (uint64_t)-i;
    c->label = (Label){"checksum",    SGB_F32, SGB_TIER_SCALAR,       draw->shape.m,
                       draw->shape.k, 1,       .bytes = case_bytes(c)};
    return true;
}

const Row checksum_rows[] = {{"random arrays", EACH_VARIANT, make, 64, 16},
                             {"digest", DIGESTED, make, 16},
                             {"checksum", TIMED, make, 1, .shapes = (const Shape[]){{8192, 8192, 1}, {0}}},
                             {NULL}};
