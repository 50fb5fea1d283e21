#include "cases/attention.h"

typedef enum { DENSE, PADDED, DOCUMENTS, BIASED, PACKED, CACHED, PAGED } Layout;
enum { MOST_SEQUENCES = 3, MOST_HEADS = 64 };

typedef struct {
    Case *c;
    SgbAttention *a;
    Layout layout;
    Values values;
    int skew; // elements before each buffer and after each row
    uint64_t *random;
    bool plain, long_cache, dropped_or_capped; // the row's option
} Sample;

// Heads lie side by side in each position. `filled` is false for one that is only written.
static void add(const Sample *s, const char *name, SgbHeads *at, int64_t entries, int64_t positions,
                int64_t heads, int64_t width, bool written, bool filled) {
    const int64_t pitch = width + s->skew, rows = entries * positions * heads;
    const int size = sgb_type_size(s->a->dtype);
    const uint64_t seed = random_bits(s->random);
    *at = (SgbHeads){0, positions * heads * pitch, pitch, heads * pitch};
    void *first = (written ? case_output : case_input)(s->c, name, &at->base,
                                                       span_bytes(rows, width, pitch, size), size * s->skew);
    if (filled)
        fill_matrix(s->c, first, s->a->dtype, rows, width, pitch, s->values, seed);
}

static void add_queries(const Sample *s, const char *name, SgbHeads *at, int64_t width, bool written) {
    const SgbAttention *a = s->a;
    const bool packed = s->layout == PACKED;
    add(s, name, at, packed ? 1 : a->batch, packed ? a->total_queries : a->queries, a->heads, width, written,
        !written);
}

static void add_keys(const Sample *s, const char *name, SgbHeads *at, int64_t width, bool gradient) {
    const SgbAttention *a = s->a;
    add(s, name, at,
        s->layout == PACKED  ? 1
        : s->layout == PAGED ? a->pages
                             : a->batch,
        s->layout == PACKED  ? a->total_keys
        : s->layout == PAGED ? a->page_size
                             : a->keys,
        a->key_heads, width, gradient || a->new_keys, !gradient);
}

static void add_array(const Sample *s, const char *name, uint64_t *field, const void *values, int64_t bytes) {
    void *first = case_input(s->c, name, field, bytes, 0);
    if (!s->c->hollow)
        memcpy(first, values, (size_t)bytes);
}

static void add_floats(const Sample *s, const char *name, uint64_t *field, int64_t count, float step) {
    float values[MOST_SEQUENCES * MOST_HEADS];
    for (int i = 0; i < count; i++)
        values[i] = step * (float)random_between(s->random, 0, 40);
    add_array(s, name, field, values, 4 * count);
}

static void add_mask(const Sample *s) {
    static const float PADDINGS[] = {-INFINITY, -1e4F, -1e9F};
    SgbAttention *a = s->a;
    const uint64_t seed = random_bits(s->random);
    const int kind = (int)(seed % 4);
    a->mask_kind = s->layout == BIASED || kind < 3 ? SGB_MASK_ADDITIVE : SGB_MASK_BOOLEAN;
    a->mask_dtype = seed / 4 % 2 ? a->dtype : SGB_F32;
    const int64_t heads = s->layout == BIASED ? a->heads : 1, rows = s->layout == PADDED ? 1 : a->queries,
                  each = rows * a->keys;
    const int size = a->mask_kind == SGB_MASK_BOOLEAN ? 1 : sgb_type_size(a->mask_dtype);
    a->mask = (SgbHeads){0, heads * each, heads > 1 ? each : 0, rows > 1 ? a->keys : 0};
    unsigned char *mask = case_input(s->c, "mask", &a->mask.base, a->batch * heads * each * size, size);
    for (int64_t i = 0; i < a->batch * heads * each && !s->c->hollow; i++) {
        const int64_t key = i % a->keys, diagonal = i % each / a->keys + a->keys - a->queries;
        const int64_t length = 1 + (int64_t)((seed / 8 + 37 * (uint64_t)(i / each)) % (uint64_t)a->keys);
        uint64_t random = seed + (uint64_t)i;
        const bool masked = s->layout == PADDED      ? key < length - 1
                            : s->layout == DOCUMENTS ? key / length != diagonal / length
                                                     : random_one_in(&random, 5);
        if (size == 1)
            mask[i] = !masked;
        else if (masked || s->layout != BIASED)
            sgb_store(a->mask_dtype, (uintptr_t)(mask + i * size), masked ? PADDINGS[kind % 3] : 0);
        else
            store_value(a->mask_dtype, (uintptr_t)(mask + i * size), VALUES_ORDINARY, false, seed,
                        (uint64_t)i);
    }
}

static int64_t add_starts(const Sample *s, const char *name, uint64_t *field, int64_t most) {
    int32_t starts[MOST_SEQUENCES + 1] = {(int32_t)random_between(s->random, 0, 2)};
    for (int i = 0; i < s->a->batch; i++)
        starts[i + 1] = starts[i] + (int32_t)(i == 0 ? most : random_between(s->random, 0, most));
    add_array(s, name, field, starts, 4 * (s->a->batch + 1));
    return starts[s->a->batch] + 1;
}

// Some lengths and pages are out of range.
static void add_cache(const Sample *s) {
    static const int PLAIN_PAGES[] = {16, 48, 64, 128, 256};
    SgbAttention *a = s->a;
    int32_t lengths[MOST_SEQUENCES], starts[MOST_SEQUENCES], positions[MOST_SEQUENCES];
    for (int i = 0; i < a->batch; i++) {
        lengths[i] =
            (int32_t)(random_one_in(s->random, 8) ? (int64_t)(uint32_t)random_bits(s->random) + INT32_MIN
                                                  : a->keys + 1 - random_size(s->random, 8));
        starts[i] = (int32_t)random_between(s->random, -1, a->keys / 4);
        positions[i] = (int32_t)random_between(s->random, 0, 3000);
    }
    add_array(s, "key_lengths", &a->key_lengths, lengths, 4 * a->batch);
    if (random_one_in(s->random, 3))
        add_array(s, "key_starts", &a->key_starts, starts, 4 * a->batch);
    if (!s->plain && random_one_in(s->random, 3))
        add_array(s, "first_positions", &a->first_positions, positions, 4 * a->batch);
    a->new_keys = random_one_in(s->random, 2) ? a->queries : 0;
    if (a->new_keys) {
        add(s, "new_k", &a->new_k, a->batch, a->new_keys, a->key_heads, a->depth, false, true);
        add(s, "new_v", &a->new_v, a->batch, a->new_keys, a->key_heads, a->value_depth, false, true);
    }
    if (s->layout != PAGED)
        return;
    a->page_size = s->plain ? PLAIN_PAGES[random_between(s->random, 0, SGB_COUNT(PLAIN_PAGES) - 1)]
                   : random_one_in(s->random, 2) ? 16
                                                 : random_between(s->random, 1, 300);
    a->pages = a->batch * sgb_ceil_div(a->keys, a->page_size);
    const int64_t wrong = random_between(s->random, 0, 4 * a->pages);
    int32_t *table = case_input(s->c, "block_table", &a->block_table, 4 * a->pages, 0);
    for (int64_t i = 0; i < a->pages && !s->c->hollow; i++)
        table[i] = i != wrong ? (int32_t)(a->pages - 1 - i) : i % 2 ? INT32_MAX : -1;
}

static void add_dropout(const Sample *s) {
    const uint64_t seed = random_bits(s->random);
    static const float SHARES[] = {0.3F, 0.1F, 0.5F, 0.8F, 0x1p-16F, 0x1p-17F, 1 - 0x1p-16F};
    s->a->dropout = SHARES[s->dropped_or_capped ? seed % SGB_COUNT(SHARES) : 0];
    add_array(s, "dropout_seed", &s->a->dropout_seed, &seed, sizeof seed);
}

static void add_options(const Sample *s) {
    SgbAttention *a = s->a;
    uint64_t *random = s->random;
    static const float SCALES[] = {1, 1, 1, 1, 1, -1, 0, 1e7F, 40};
    a->scale = SCALES[random_between(random, 0, SGB_COUNT(SCALES) - 1)] / sqrtf((float)a->depth);
    a->causal = !random_one_in(random, 3);
    a->end_aligned = !random_one_in(random, 4);
    a->lookahead = a->causal && random_one_in(random, 5) ? random_size(random, 7) : 0;
    a->window = random_one_in(random, 4) ? random_size(random, 10) : 0;
    if (random_one_in(random, 4))
        add_floats(s, "sinks", &a->sinks, a->heads, 0.1F);
    if (s->plain) {
        const int64_t options = s->dropped_or_capped ? random_between(random, 1, 3) : 0;
        a->scale = a->scale ? fabsf(a->scale) : 0.1F;
        a->softcap = options & 1 ? 3.0F : 0;
        if (options & 2)
            add_dropout(s);
        return;
    }
    a->softcap = random_one_in(random, 6) ? 3.0F : 0;
    if (random_one_in(random, 6)) {
        a->alibi_stride = random_one_in(random, 2) ? a->heads : 0;
        add_floats(s, "alibi_slopes", &a->alibi_slopes, a->alibi_stride ? a->batch * a->heads : a->heads,
                   0.003F);
    }
    if (!s->long_cache && random_one_in(random, 6))
        add_dropout(s);
}

static void add_gradients(const Sample *s, int64_t rows) {
    SgbAttention *a = s->a;
    s->c->operation = sgb_find_operation("attention_backward");
    add_queries(s, "dout", &a->dout, a->value_depth, false);
    add_queries(s, "dq", &a->dq, a->depth, true);
    add_keys(s, "dk", &a->dk, a->depth, true);
    add_keys(s, "dv", &a->dv, a->value_depth, true);
    if (a->sinks)
        case_output(s->c, "dsinks", &a->dsinks, 4 * rows, 0);
    if (s->layout == BIASED) {
        a->dmask = a->mask;
        a->dmask.base = 0;
        a->dmask.head_stride = a->queries * a->keys;
        case_output(s->c, "dmask", &a->dmask.base, 4 * rows * a->keys, 0);
    }
}

static void draw_sizes(const Sample *s, int index, bool small) {
    static const int64_t HEAD_DIMS[ATTENTION_HEAD_DIMS] = {64, 128, 256, 512, 40, 81, 200, 296};
    SgbAttention *a = s->a;
    uint64_t *random = s->random;
    const bool decodes = !s->plain && random_one_in(random, 3);
    a->batch = random_between(random, 1, small ? 2 : MOST_SEQUENCES);
    a->key_heads = small ? 1 : random_between(random, 1, 2);
    a->heads = a->key_heads * random_between(random, 1, decodes ? 5 : s->plain ? 3 : 2);
    a->queries = decodes    ? random_between(random, 1, 3)
                 : s->plain ? around(128, index / 5, random)
                            : random_size(random, small ? 4 : 8);
    a->keys = random_one_in(random, 3) && a->queries < (small      ? 4
                                                        : s->plain ? 200
                                                                   : 80)
                  ? around(1024, index / 3, random)
              : random_one_in(random, 2) && !decodes ? a->queries
                                                     : around(128, index / 7, random);
    if (s->plain) {
        a->depth = 8 * random_between(random, 1, 8 << index / 8 % 3);
        a->value_depth = random_one_in(random, 2) ? 8 * random_between(random, 1, 8) : a->depth;
        if (random_one_in(random, 8) && a->keys < 400 && a->depth < 64) // more tiles than multiprocessors
            a->heads = MOST_HEADS;
        return;
    }
    a->depth = HEAD_DIMS[index / KINDS / ATTENTION_LAYOUTS];
    a->value_depth = random_one_in(random, 4) ? random_between(random, 1, a->depth) : a->depth;
}

static void draw_long_cache(const Sample *s, int index, bool small) {
    SgbAttention *a = s->a;
    uint64_t *random = s->random;
    const bool many_blocks = index == 0 && !small;       // so that each takes several segments
    const bool many_segments = index % 9 == 1 && !small; // more than a warp merges at once
    const int64_t segments = many_blocks ? 23 : many_segments ? 34 : random_between(random, 1, small ? 2 : 6);
    a->batch = many_blocks ? MOST_SEQUENCES : many_segments ? 1 : random_between(random, 1, MOST_SEQUENCES);
    a->key_heads = many_blocks ? MOST_HEADS : index % 9 == 2 && !small ? 6 : 1;
    a->heads = a->key_heads * (many_blocks ? 1 : random_between(random, 1, 10));
    a->queries = many_blocks ? 1 : random_between(random, 1, 3);
    a->keys = 1024 * segments + (index % 2 ? random_between(random, -1, 1) : random_size(random, 9));
    a->depth = many_blocks ? 8 : 8 * random_between(random, 1, 8 << index % 4);
    a->value_depth = random_one_in(random, 3) ? 8 * random_between(random, 1, a->depth / 8) : a->depth;
}

bool make_any_layout(Case *c, Draw *draw) {
    static const Layout PLAIN_LAYOUTS[] = {DENSE, PACKED, CACHED, PAGED};
    uint64_t *random = &draw->random;
    const bool dropped_or_capped = draw->row->option == ONLY_DROPPED_OR_CAPPED;
    const bool plain = draw->row->option == ONLY_PLAIN || dropped_or_capped,
               long_cache = draw->row->option == ONLY_LONG_CACHE;
    const int i = long_cache ? draw->index : draw->index / 2;
    const bool backward = !long_cache && draw->index % 2;
    const int kind = plain ? SCALAR_KINDS + i % 2 : long_cache ? SCALAR_KINDS + i / 4 % 2 : i;
    const Layout layout =
        plain ? PLAIN_LAYOUTS[i / 2 % 4] : (Layout)((long_cache ? i : i / KINDS) % ATTENTION_LAYOUTS);
    if (backward && layout >= CACHED)
        return false;
    SgbAttention *a =
        case_start(c, "attention", &(SgbAttention){.dtype = type_of_kind(kind), .tier = tier_of_kind(kind)});
    Sample s = {
        c,      a,     layout,     VALUES_ORDINARY,  !plain && !long_cache && random_one_in(random, 5),
        random, plain, long_cache, dropped_or_capped};
    (long_cache ? draw_long_cache : draw_sizes)(&s, i, draw->small);
    add_options(&s);
    // Infinities and NaNs go only where nothing is masked.
    if (layout == DENSE && !a->causal && !a->window)
        s.values = random_values(random);
    else if (random_one_in(random, 6))
        s.values = VALUES_TINY;
    case_describe(
        c,
        "%d x %d/%d heads, %d x %d, head_dim %d and %d, %s, layout %d, causal %d, window %d, scale %g, "
        "cap %g, dropout %g, skew %d, values %d",
        (int)a->batch, (int)a->heads, (int)a->key_heads, (int)a->queries, (int)a->keys, (int)a->depth,
        (int)a->value_depth, type_name(a->dtype), layout, a->causal, (int)a->window, a->scale, a->softcap,
        a->dropout, s.skew, s.values);
    if (layout == PACKED) {
        a->total_queries = add_starts(&s, "cu_seqlens_q", &a->cu_seqlens_q, a->queries);
        a->total_keys = add_starts(&s, "cu_seqlens_k", &a->cu_seqlens_k, a->keys);
    } else if (layout >= CACHED) {
        add_cache(&s);
    } else if (layout != DENSE) {
        add_mask(&s);
    }
    const int64_t rows = a->heads * (layout == PACKED ? a->total_queries : a->batch * a->queries);
    add_queries(&s, "q", &a->q, a->depth, false);
    add_keys(&s, "k", &a->k, a->depth, false);
    add_keys(&s, "v", &a->v, a->value_depth, false);
    add_queries(&s, "out", &a->out, a->value_depth, true);
    case_output(c, "statistics", &a->statistics, 8 * rows, 0);
    if (backward) {
        case_advance(c, draw->producer);
        add_gradients(&s, rows);
    } else if (c->count < SGB_MOST_REGIONS) {
        case_output(c, "lse", &a->lse, 4 * rows, 0);
    }
    return true;
}

bool make_attention_digested(Case *c, Draw *draw) {
    const bool tensor = draw->row->tier == SGB_TIER_TENSOR;
    const int kinds = tensor ? KINDS - SCALAR_KINDS : SCALAR_KINDS, i = draw->index / 2, lap = i / kinds;
    const int sort = lap % ATTENTION_LAYOUTS +
                     ATTENTION_LAYOUTS * (i % 3 * 3 + lap) % (ATTENTION_LAYOUTS * ATTENTION_HEAD_DIMS);
    Draw fixed = {draw->row, 2 * (tensor * SCALAR_KINDS + i % kinds + KINDS * sort) + draw->index % 2,
                  (uint64_t)draw->index, true, draw->producer};
    return make_any_layout(c, &fixed);
}

// Query i gives its second key the exponent -i / 1024, and its first key 0. Only the second has a value.
bool make_every_weight(Case *c, Draw *draw) {
    enum { WIDTH = 8, QUERIES = 128 << 10 };
    const int type = SGB_BF16;
    const float keys[2 * WIDTH] = {[WIDTH] = -1, -0x1p-5F, -0x1p-10F},
                         values[2 * WIDTH] = {[WIDTH] = 1, 0x1p15F};
    SgbAttention *a = case_start(c, "attention",
                                 &(SgbAttention){.out.row_stride = WIDTH,
                                                 .q.row_stride = WIDTH,
                                                 .k.row_stride = WIDTH,
                                                 .v.row_stride = WIDTH,
                                                 .batch = 1,
                                                 .heads = 1,
                                                 .queries = QUERIES,
                                                 .keys = 2,
                                                 .depth = WIDTH,
                                                 .dtype = type,
                                                 .tier = SGB_TIER_TENSOR,
                                                 .scale = 0x1.62e43p-1F});
    case_describe(c, "every weight");
    char *q = case_input(c, "q", &a->q.base, 2LL * WIDTH * QUERIES, 0),
         *k = case_input(c, "k", &a->k.base, sizeof keys / 2, 0),
         *v = case_input(c, "v", &a->v.base, sizeof values / 2, 0);
    case_output(c, "out", &a->out.base, 2LL * WIDTH * QUERIES, 0);
    case_output(c, "statistics", &a->statistics, 8LL * QUERIES, 0);
    for (int64_t i = 0; i < (int64_t)WIDTH * QUERIES && !c->hollow; i++) {
        const int64_t query = i / WIDTH, digits[WIDTH] = {query >> 10, query >> 5 & 31, query & 31};
        sgb_store(type, (uintptr_t)(q + 2 * i), (float)digits[i % WIDTH]);
        if (query < 2) {
            sgb_store(type, (uintptr_t)(k + 2 * i), keys[i]);
            sgb_store(type, (uintptr_t)(v + 2 * i), values[i]);
        }
    }
    if (draw->index == 0)
        return true;
    // The gradient of a bias is in f32, so it shows all 11 bits of a probability.
    case_advance(c, draw->producer);
    c->operation = sgb_find_operation("attention_backward");
    a->mask_kind = SGB_MASK_ADDITIVE;
    a->dout = a->mask = (SgbHeads){0};
    a->dq.row_stride = a->dk.row_stride = a->dv.row_stride = WIDTH;
    a->dmask.row_stride = 2;
    char *dout = case_input(c, "dout", &a->dout.base, 2LL * WIDTH, 0),
         *mask = case_input(c, "mask", &a->mask.base, 8, 0);
    case_output(c, "dq", &a->dq.base, 2LL * WIDTH * QUERIES, 0);
    case_output(c, "dk", &a->dk.base, 4LL * WIDTH, 0);
    case_output(c, "dv", &a->dv.base, 4LL * WIDTH, 0);
    case_output(c, "dmask", &a->dmask.base, 8LL * QUERIES, 0);
    for (int64_t i = 0; i < WIDTH && !c->hollow; i++) {
        sgb_store(type, (uintptr_t)(dout + 2 * i), i == 0);
        mask[i] = 0;
    }
    return true;
}
