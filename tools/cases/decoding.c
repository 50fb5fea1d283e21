// The cases of the fused layers of a decoding step.
#include "cases/decoding.h"

void add_norm(Case *c, SgbNorm *norm, int64_t length, int dtype, uint64_t *random) {
    norm->epsilon = 1e-5F;
    norm->weight_dtype = random_one_in(random, 3) ? (int32_t)random_between(random, 0, SGB_F16) : dtype;
    norm->normalized_dtype = random_one_in(random, 3) ? SGB_F32 : dtype;
    fill_wide(c,
              case_input(c, "a norm's weight", &norm->weight, length * sgb_type_size(norm->weight_dtype), 0),
              norm->weight_dtype, length, VALUES_ORDINARY, 3);
}

static void add_matrix(Case *c, const char *name, const uint64_t *field, int64_t count, int dtype,
                       Values values, bool timed) {
    void *first = case_input(c, name, field, 2 * count, 0);
    if (timed)
        fill_quickly(c, first, dtype, count, (uint64_t)c->count);
    else
        fill_wide(c, first, dtype, count, values, (uint64_t)c->count);
}

// When it is timed, it is a norm, and a gate with N results, on x[M, K].
bool projections_case(Case *c, Draw *draw, int format) {
    const bool timed = draw->row->use == TIMED, large = draw->row->option;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const int kind = timed ? 3 : draw->index / 2 % 4; // the layers less one, or a gate
    SgbProject *p =
        case_start(c, format ? "fp8_project" : "project",
                   &(SgbProject){.dtype = SGB_BF16 + draw->index % 2, .gated = kind == 3, .format = format});
    SgbProjection *const layers[] = {&p->first, &p->second, &p->third};
    const uint64_t *const scales[] = {&p->first_scales, &p->second_scales, &p->third_scales};
    const Values values = timed || large ? VALUES_ORDINARY : random_values(random);
    p->activation = timed ? 0 : (int32_t)random_between(random, 0, 3);
    p->settled = timed || random_one_in(random, 2);
    p->rows = timed ? draw->shape.m : random_size(random, large ? 3 : 7);
    p->k = timed ? draw->shape.k
                 : 8 * (1 + random_size(random, draw->small && draw->row->use != DIGESTED ? 5
                                                : draw->index % 3                         ? 7
                                                                                          : 9));
    p->k = large && draw->index % 3 == 0 ? 8 * random_between(random, 513, 1024) : p->k;
    p->k = sgb_round_up(p->k, format ? 16 : 8);
    case_describe(c, "%d x %d %s, kind %d, values %d", (int)p->rows, (int)p->k, type_name(p->dtype), kind,
                  values);
    add_matrix(c, "x", &p->x, p->rows * p->k, p->dtype, values, timed);
    if (timed || random_one_in(random, 2))
        add_norm(c, &p->norm, p->k, p->dtype, random);
    for (int i = 0; i < (p->gated ? 2 : kind + 1); i++) {
        SgbProjection *l = layers[i];
        const int64_t eights =
            large && p->k <= 1024 ? random_between(random, 600, 1800) : 1 + random_size(random, 4);
        l->n = timed ? draw->shape.n : p->gated && i ? p->first.n : 8 * eights;
        if (format)
            add_fp8_weights(c, (Fp8Weights){&l->weight, scales[i], format, 1, l->n, p->k, values});
        else
            add_matrix(c, "a weight", &l->weight, l->n * p->k, p->dtype, values, timed || large);
        case_buffer(c, &l->weight)->rotates = timed;
        if (!timed && random_one_in(random, 2))
            add_matrix(c, "a bias", &l->bias, l->n, p->dtype, values, false);
        if (!p->gated || !i)
            case_output(c, "an out", &l->out, 2 * p->rows * l->n, 0);
    }
    if (!timed && random_one_in(random, 2))
        add_matrix(c, "residual", &p->residual, p->rows * p->first.n, p->dtype, values, false);
    c->label = (Label){"norm_swiglu", p->dtype, SGB_TIER_TENSOR,       p->rows, p->k,
                       p->first.n,    true,     .bytes = case_bytes(c)};
    return true;
}

static bool make_project(Case *c, Draw *draw) {
    return projections_case(c, draw, 0);
}

// By position, with a gap after each head.
static void add_heads(Case *c, const char *name, SgbHeads *tensor, const SgbRopeAppend *r, Shape shape,
                      Values values) {
    const int64_t pitch = r->head_dim + 1, count = shape.m * shape.k * shape.n * pitch,
                  bytes = count * sgb_type_size(r->dtype);
    *tensor = (SgbHeads){0, shape.k * shape.n * pitch, pitch, shape.k * pitch};
    if (values == VALUES_KINDS)
        case_output(c, name, &tensor->base, bytes, 0);
    else
        fill_wide(c, case_input(c, name, &tensor->base, bytes, 0), r->dtype, count, values,
                  (uint64_t)c->count);
}

// No two tokens have one place, and some have none.
static void add_places(Case *c, SgbRopeAppend *r, int way, uint64_t random) {
    const int64_t tokens = r->batch * r->positions, room = r->pages * r->page_size;
    int64_t *slots = way == 0 ? case_input(c, "slots", &r->slots, 8 * tokens, 0) : NULL;
    int32_t *lengths = way ? case_input(c, "key_lengths", &r->key_lengths, 4 * r->batch, 0) : NULL;
    r->block_table_stride = way == 2 ? 3 : 0;
    int32_t *table = way == 2 ? case_input(c, "block_table", &r->block_table, 4 * 3L * r->batch, 0) : NULL;
    for (int64_t i = 0; slots && !c->hollow && i < tokens; i++)
        slots[i] = random_one_in(&random, 5) ? -1 : room + 1 - 2 * i;
    for (int64_t i = 0; lengths && !c->hollow && i < r->batch; i++)
        lengths[i] = (int32_t)random_between(&random, -1, (table ? 3 : 1) * r->page_size);
    for (int64_t i = 0; table && !c->hollow && i < 3 * r->batch; i++)
        table[i] = (int32_t)(r->pages - i);
}

static bool make_append(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbRopeAppend *r = case_start(c, "rope_append", &(SgbRopeAppend){.dtype = draw->index % 3});
    const Values values = random_values(random);
    r->batch = random_between(random, 1, 4);
    r->positions = random_between(random, 1, 3);
    r->num_kv_heads = random_between(random, 1, 2);
    r->heads = r->num_kv_heads * random_between(random, 1, 3);
    r->head_dim =
        random_one_in(random, 2) ? 32 << random_between(random, 0, 3) : 2 * random_between(random, 1, 128);
    r->rotary_dim = random_one_in(random, 2) ? 0 : 2 * random_between(random, 1, r->head_dim / 2);
    r->pages = random_between(random, 1, 3 * r->batch);
    r->page_size = random_between(random, 1, 8);
    case_describe(c, "head_dim %d, rotary_dim %d, %s, values %d", (int)r->head_dim, (int)r->rotary_dim,
                  type_name(r->dtype), values);
    const Shape queries = {r->batch, r->heads, r->positions},
                keys = {r->batch, r->num_kv_heads, r->positions}, tables = {r->batch, 1, r->positions},
                cache = {r->pages, r->num_kv_heads, r->page_size};
    add_heads(c, "q", &r->q, r, queries, values);
    add_heads(c, "k", &r->k, r, keys, values);
    add_heads(c, "v", &r->v, r, keys, values);
    add_heads(c, "cos", &r->cos, r, tables, VALUES_ORDINARY);
    add_heads(c, "sin", &r->sin, r, tables, VALUES_ORDINARY);
    add_heads(c, "q_out", &r->q_out, r, queries, VALUES_KINDS);
    add_heads(c, "k_cache", &r->k_cache, r, cache, VALUES_KINDS);
    add_heads(c, "v_cache", &r->v_cache, r, cache, VALUES_KINDS);
    for (int i = 0; i < 2; i++)
        if (!random_one_in(random, 3))
            add_norm(c, i ? &r->k_norm : &r->q_norm, r->head_dim, r->dtype, random);
    add_places(c, r, draw->index / 3 % 3, random_bits(random));
    return true;
}

static bool make_route(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbRoute *r = case_start(c, "route",
                             &(SgbRoute){.dtype = draw->index % 3,
                                         .weights_dtype = draw->index / 3 % 3,
                                         .normalize = draw->index % 2});
    const Values values = random_values(random);
    r->rows = random_between(random, 1, 9);
    r->experts = random_between(random, 1, 2 << random_between(random, 0, 8));
    r->top_k = random_between(random, 1, r->experts < 16 ? r->experts : 16);
    case_describe(c, "%d of %d, %s, values %d", (int)r->top_k, (int)r->experts, type_name(r->dtype), values);
    fill_wide(c, case_input(c, "logits", &r->logits, r->rows * r->experts * sgb_type_size(r->dtype), 0),
              r->dtype, r->rows * r->experts, values, random_bits(random));
    case_output(c, "weights", &r->weights, r->rows * r->top_k * sgb_type_size(r->weights_dtype), 0);
    case_output(c, "indices", &r->indices, 8 * r->rows * r->top_k, 0);
    return true;
}

// Some rows name an expert twice, or one that there is not.
bool experts_case(Case *c, Draw *draw, int format) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    SgbExperts *e = case_start(c, format ? "fp8_experts" : "experts",
                               &(SgbExperts){.dtype = SGB_BF16 + draw->index % 2,
                                             .weights_dtype = draw->index / 2 % 3,
                                             .format = format});
    const Values values = random_values(random);
    const bool many = draw->index % 5 == 4;
    e->activation = (int32_t)random_between(random, 0, 3);
    e->rows = random_between(random, 1, many || random_one_in(random, 3) ? 64 : 4);
    e->experts = random_between(random, 1, many ? 512 : 8);
    e->top_k = random_between(random, 1, e->experts < 16 ? e->experts : 16);
    e->k = (format ? 16 : 8) * random_between(random, 1, many ? 4 : 40);
    e->n = (format ? 16 : 8) * random_between(random, 1, many ? 4 : 40);
    case_describe(c, "%d x %d x %d, %d of %d, %s, values %d", (int)e->rows, (int)e->k, (int)e->n,
                  (int)e->top_k, (int)e->experts, type_name(e->dtype), values);
    const int64_t choices = e->rows * e->top_k;
    int64_t *indices = case_input(c, "indices", &e->indices, 8 * choices, 0);
    uint64_t drawn = random_bits(random);
    for (int64_t i = 0; !c->hollow && i < choices; i++)
        indices[i] = random_between(&drawn, -1, e->experts);
    fill_wide(c, case_input(c, "weights", &e->weights, choices * sgb_type_size(e->weights_dtype), 0),
              e->weights_dtype, choices, VALUES_ORDINARY, 1);
    add_matrix(c, "x", &e->x, e->rows * e->k, e->dtype, values, false);
    if (format) {
        add_fp8_weights(c, (Fp8Weights){&e->gate_up, &e->gate_up_scales, format, 2 * e->experts, e->n, e->k});
        add_fp8_weights(c, (Fp8Weights){&e->down, &e->down_scales, format, e->experts, e->k, e->n});
    } else {
        add_matrix(c, "gate_up", &e->gate_up, 2 * e->experts * e->n * e->k, e->dtype, VALUES_ORDINARY, false);
        add_matrix(c, "down", &e->down, e->experts * e->n * e->k, e->dtype, VALUES_ORDINARY, false);
    }
    if (random_one_in(random, 2))
        add_matrix(c, "residual", &e->residual, e->rows * e->k, e->dtype, values, false);
    case_output(c, "out", &e->out, 2 * e->rows * e->k, 0);
    return true;
}

static bool make_experts(Case *c, Draw *draw) {
    return experts_case(c, draw, 0);
}

const Row decoding_rows[] = {
    {"projections", EACH_VARIANT, make_project, 160, 41},
    {"long and wide projections", EACH_VARIANT, make_project, 24, .option = 1},
    {"rotating and caching", COMPARED, make_append, 180, 37},
    {"routing", COMPARED, make_route, 180, 19},
    {"experts", EACH_VARIANT, make_experts, 60, 11},
    {"digest of routing", DIGESTED, make_route, 36, .tier = SGB_TIER_SCALAR},
    {"digest of experts", DIGESTED, make_experts, 12, .tier = SGB_TIER_TENSOR},
    {"digest of projections", DIGESTED, make_project, 48, .tier = SGB_TIER_TENSOR},
    {"digest of rotating", DIGESTED, make_append, 36, .tier = SGB_TIER_SCALAR},
    {"decoding", TIMED, make_project, 1,
     .shapes = (const Shape[]){{1, 1024, 3072}, {64, 1024, 3072}, {1, 4096, 12288}, {64, 4096, 12288}, {0}}},
    {NULL}};
