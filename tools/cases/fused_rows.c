// The cases of the fused row operations.
#include "harness/table.h"

typedef struct {
    const char *name;
    const uint64_t *field;
    int64_t rows; // 0 if the case lacks it
    bool written;
} Part;

static void add(Case *c, const Part *parts, size_t count, int type, int64_t length, Values values) {
    for (const Part *part = parts; part < parts + count; part++) {
        if (!part->rows)
            continue;
        void *first = (part->written ? case_output : case_input)(
            c, part->name, part->field, part->rows * length * sgb_type_size(type), 0);
        if (!part->written)
            fill_matrix(c, first, type, part->rows, length, length, values, (uint64_t)c->count);
    }
}

enum { MANY_ROWS = 1, COMMON_LENGTH = 2 }; // a row's options. With the first, teams take several rows each.

// With RoPE, then three of RMS norms, and two of layer norms.
static const int COMMON_LENGTHS[] = {128, 1024, 2048, 4096, 768, 1024};

static bool make_norm(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const bool backward = draw->index % 2, common = draw->row->option & COMMON_LENGTH;
    const int place = draw->index / 2 % (int)SGB_COUNT(COMMON_LENGTHS);
    const bool rotates = common ? place == 0 : draw->index / 4 % 3 == 1,
               layer = common ? place > 3 : draw->index / 4 % 3 == 2;
    const bool brief = draw->small || draw->row->use == DIGESTED;
    SgbFusedNorm *n = case_start(c, backward ? "fused_norm_backward" : "fused_norm",
                                 &(SgbFusedNorm){.operation = layer ? SGB_ROW_LAYER_NORM : SGB_ROW_RMS_NORM,
                                                 .dtype = SGB_BF16 + draw->index / 2 % 2,
                                                 .epsilon = 1e-5F});
    n->normalized_dtype = !layer && random_one_in(random, 2) ? n->dtype : SGB_F32;
    n->length = rotates ? 16 << random_between(random, 0, 5) : 8 * sgb_min(1 + random_size(random, 10), 1024);
    if (common) {
        n->dtype = SGB_BF16;
        n->normalized_dtype = n->normalized_dtype == SGB_F32 ? SGB_F32 : SGB_BF16;
        n->length = COMMON_LENGTHS[place];
    }
    n->rows = draw->row->option & MANY_ROWS && !brief
                  ? random_between(random, 2 << 20, backward ? 6 << 20 : 12 << 20) / n->length
                  : 1 + random_size(random, brief ? 4 : 7);
    n->heads = random_between(random, 1, 5);
    n->positions = random_between(random, 1, 9);
    const Values values = draw->row->option & MANY_ROWS ? VALUES_ORDINARY : random_values(random);
    const int64_t rows = n->rows, terms = random_between(random, 1, rotates ? 1 : SGB_MOST_NORM_GRADS),
                  some = random_between(random, 0, 31) & ~(int)rotates;
    const int64_t added = !backward && some & 1 ? rows : 0, tables = rotates ? n->positions : 0;
    const Part both[] = {{"x", &n->x, rows},
                         {"weight", &n->weight, 1},
                         {"bias", &n->bias, layer && some & 2},
                         {"cos", &n->cos, tables},
                         {"sin", &n->sin, tables},
                         {"addend", &n->addend, added},
                         {"sum", &n->sum, added, true},
                         {"out", &n->out, !backward || (!rotates && some & 4) ? rows : 0, true}},
               gradients[] = {{"grads[0]", &n->grads[0], rows},
                              {"grads[1]", &n->grads[1], terms > 1 ? rows : 0},
                              {"grads[2]", &n->grads[2], terms > 2 ? rows : 0},
                              {"residual_grad", &n->residual_grad, some & 1 ? rows : 0},
                              {"dx", &n->dx, rows, true},
                              {"dweight", &n->dweight, some > 3, true},
                              {"dbias", &n->dbias, layer && some & 8, true}},
               statistics[] = {{"mean", &n->mean, layer, !backward}, {"rstd", &n->rstd, 1, !backward}};
    case_describe(c, "norm %d of %d x %d %s, with parts %d, values %d", n->operation, (int)rows,
                  (int)n->length, type_name(n->dtype), (int)some, values);
    add(c, both, SGB_COUNT(both), n->dtype, n->length, values);
    add(c, gradients, backward ? SGB_COUNT(gradients) : 0, n->dtype, n->length, values);
    add(c, statistics, SGB_COUNT(statistics), SGB_F32, rows, VALUES_ORDINARY);
    return true;
}

// An RMS norm of a sum, on M rows of length K.
static bool make_timed(Case *c, Draw *draw) {
    const bool backward = draw->index % 2;
    const int64_t rows = draw->shape.m, length = draw->shape.k;
    SgbFusedNorm *n = case_start(
        c, backward ? "fused_norm_backward" : "fused_norm",
        &(SgbFusedNorm){.rows = rows, length, .operation = SGB_ROW_RMS_NORM, SGB_BF16, SGB_BF16, 1e-5F});
    const Part parts[] = {{"x", &n->x, rows},
                          {"weight", &n->weight, 1},
                          {"out", &n->out, rows, true},
                          {"addend", backward ? &n->residual_grad : &n->addend, rows},
                          {"sum", backward ? &n->dx : &n->sum, rows, true},
                          {"grads[0]", &n->grads[0], backward * rows},
                          {"dweight", &n->dweight, backward, true}};
    case_describe(c, "%d x %d", (int)rows, (int)length);
    add(c, parts, SGB_COUNT(parts), SGB_BF16, length, VALUES_ORDINARY);
    add(c, &(Part){"rstd", &n->rstd, 1, !backward}, 1, SGB_F32, rows, VALUES_ORDINARY);
    c->label = (Label){backward ? "add_norm_bwd" : "add_norm",
                       SGB_BF16,
                       SGB_TIER_SCALAR,
                       rows,
                       length,
                       1,
                       .bytes = case_bytes(c)};
    return true;
}

// Some places lie outside the results.
static bool make_mix(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const bool backward = draw->index % 2;
    SgbMix *m =
        case_start(c, backward ? "mix_backward" : "mix", &(SgbMix){.dtype = SGB_BF16 + draw->index / 2 % 2});
    m->weights_dtype = draw->index / 4 % 2 ? SGB_F32 : m->dtype;
    m->tokens = random_between(random, 1, 5);
    m->top_k = random_between(random, 1, 16);
    m->length = 8 * sgb_min(1 + random_size(random, draw->index % 5 ? 8 : 12), 4096);
    const Values values = random_values(random);
    const int64_t rows = m->tokens * m->top_k, stray = random_between(random, 0, 3 * rows);
    const Part arrays[] = {{"results", &m->results, rows},
                           {"out", &m->out, backward ? 0 : m->tokens, true},
                           {"grad", &m->grad, backward ? m->tokens : 0},
                           {"dresults", &m->dresults, backward ? rows : 0, true}},
               weights[] = {{"weights", &m->weights, backward || draw->index % 3},
                            {"dweights", &m->dweights, backward, true}};
    case_describe(c, "%d x %d x %d %s, values %d", (int)m->tokens, (int)m->top_k, (int)m->length,
                  type_name(m->dtype), values);
    add(c, arrays, SGB_COUNT(arrays), m->dtype, m->length, values);
    add(c, weights, SGB_COUNT(weights), m->weights_dtype, rows, values);
    int64_t *places = case_input(c, "places", &m->places, 8 * rows, 0);
    for (int64_t i = 0; i < rows && !c->hollow; i++)
        places[i] = i != stray ? (i * 83 + 1) % rows : i % 2 ? rows : -1;
    return true;
}

const Row fused_rows_rows[] = {
    {"norms", COMPARED, make_norm, 240, 49},
    {"norms of many rows", COMPARED, make_norm, 36, 5, .option = MANY_ROWS},
    {"common lengths", COMPARED, make_norm, 96, 12, .option = COMMON_LENGTH},
    {"many rows of those", COMPARED, make_norm, 24, 3, .option = COMMON_LENGTH | MANY_ROWS},
    {"mixing", COMPARED, make_mix, 80, 17},
    {"digest", DIGESTED, make_norm, 48},
    {"digest", DIGESTED, make_mix, 16},
    {"fused_rows", TIMED, make_timed, 2, .shapes = (const Shape[]){{8192, 1024, 1}, {8192, 4096, 1}, {0}}},
    {NULL}};
