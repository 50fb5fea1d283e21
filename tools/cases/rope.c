// The cases of the rotary embedding.
#include "harness/table.h"

// Heads lie side by side, or else one after another. `skew` elements come before the buffer and after each
// row.
typedef struct {
    Values values;
    bool by_position, timed;
    int skew;
} Style;

static void add(Case *c, Style style, const char *name, SgbHeads *tensor, int type, int64_t batch,
                int64_t heads, int64_t width, bool written) {
    const int64_t positions = ((const SgbRope *)c->descriptor)->positions, pitch = width + style.skew;
    const int size = sgb_type_size(type);
    const int64_t count = span_bytes(batch * heads * positions, width, pitch, 1);
    if (!heads)
        return;
    *tensor =
        (SgbHeads){0, batch > 1 ? heads * positions * pitch : 0,
                   style.by_position ? pitch : positions * pitch, style.by_position ? heads * pitch : pitch};
    void *first =
        (written ? case_output : case_input)(c, name, &tensor->base, count * size, style.skew * size);
    if (!written && style.timed)
        fill_quickly(c, first, type, count, (uint64_t)c->count);
    else if (!written)
        fill_matrix(c, first, type, batch * heads * positions, width, pitch, style.values,
                    (uint64_t)c->count);
}

static const uint32_t STYLES[] = {SGB_ROPE_INTERLEAVED, SGB_ROPE_INTERLEAVED | SGB_ROPE_PAIR_TABLES,
                                  SGB_ROPE_UNROUNDED, SGB_ROPE_INTERLEAVED | SGB_ROPE_UNROUNDED,
                                  SGB_ROPE_INTERLEAVED | SGB_ROPE_PAIR_TABLES | SGB_ROPE_UNROUNDED};

// When it is timed, it is on M positions with N heads of K, and a quarter as many KV heads.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED, backward = draw->index % 2, mixed = draw->index / 6 % 3 == 2;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbRope *r =
        case_start(c, backward ? "rope_backward" : "rope", &(SgbRope){.dtype = (1 + draw->index / 2) % 3});
    const Style style = {timed ? VALUES_ORDINARY : random_values(random), timed || random_one_in(random, 2),
                         timed, !timed && random_one_in(random, 3)};
    r->out_dtype = mixed ? (int32_t)random_between(random, 0, 2) : r->dtype;
    r->table_dtype = mixed ? (int32_t)random_between(random, 0, 2) : r->dtype;
    r->style = draw->row->option ? STYLES[draw->index / 18 % SGB_COUNT(STYLES)] : 0;
    r->batch = timed ? 1 : random_between(random, 1, 3);
    r->heads = timed ? draw->shape.n : random_between(random, 1, 4);
    r->num_kv_heads = timed ? r->heads / 4 : random_between(random, 0, 2);
    r->positions = timed ? draw->shape.m : random_size(random, 4);
    r->rotary_dim = timed                      ? draw->shape.k
                    : random_one_in(random, 2) ? 16 + 16 * random_size(random, 3)
                                               : 2 + 2 * random_size(random, 9);
    r->head_dim = r->rotary_dim + (!timed && random_one_in(random, 3) ? random_size(random, 6) : 0);
    const int64_t tables = random_one_in(random, 2) ? 1 : r->batch;
    case_describe(c, "%d x %d + %d x %d x %d of %d, values %d", (int)r->batch, (int)r->heads,
                  (int)r->num_kv_heads, (int)r->positions, (int)r->rotary_dim, (int)r->head_dim,
                  style.values);
    add(c, style, "q", &r->q, r->dtype, r->batch, r->heads, r->head_dim, false);
    add(c, style, "k", &r->k, r->dtype, r->batch, r->num_kv_heads, r->head_dim, false);
    add(c, style, "cos", &r->cos, r->table_dtype, tables, 1, r->rotary_dim, false);
    add(c, style, "sin", &r->sin, r->table_dtype, tables, 1, r->rotary_dim, false);
    add(c, style, "q_out", &r->q_out, r->out_dtype, r->batch, r->heads, r->head_dim, true);
    add(c, style, "k_out", &r->k_out, r->out_dtype, r->batch, r->num_kv_heads, r->head_dim, true);
    c->label = (Label){"rope",      r->dtype, SGB_TIER_SCALAR,       r->positions,
                       r->head_dim, r->heads, .bytes = case_bytes(c)};
    return true;
}

const Row rope_rows[] = {{"random shapes", COMPARED, make, 216, 37},
                         {"other styles", COMPARED, make, 180, 31, .option = 1},
                         {"digest", DIGESTED, make, 54},
                         {"rope", TIMED, make, 1, .shapes = (const Shape[]){{8192, 128, 32}, {0}}},
                         {NULL}};
