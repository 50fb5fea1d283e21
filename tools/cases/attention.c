// The cases of attention.
#include "cases/attention.h"

typedef enum { UNMASKED, CAUSAL, PADDED, WINDOW, HOLES, BIASED, MASKINGS } Masking;

typedef struct {
    SgbAttention sizes; // with its type and its tier
    Masking masking;
    Values values;
    int skew; // elements before each buffer and after each row
    uint64_t seed;
    bool timed;
} Sample;

// Heads lie side by side in each position, as a projection leaves them.
static void add(Case *c, const Sample *s, const char *name, SgbHeads *at, bool of_keys, int64_t width,
                bool written) {
    const SgbAttention *a = &s->sizes;
    const int64_t heads = of_keys ? a->key_heads : a->heads, positions = of_keys ? a->keys : a->queries,
                  pitch = width + s->skew;
    const int size = sgb_type_size(a->dtype);
    *at = (SgbHeads){0, positions * heads * pitch, pitch, heads * pitch};
    void *first = (written ? case_output : case_input)(
        c, name, &at->base, span_bytes(a->batch * positions * heads, width, pitch, size), size * s->skew);
    if (!written && s->timed)
        fill_quickly(c, first, a->dtype, a->batch * positions * heads * width, (uint64_t)c->count);
    else if (!written)
        fill_matrix(c, first, a->dtype, a->batch * positions * heads, width, pitch, s->values,
                    s->seed + (uint64_t)c->count);
}

static bool is_masked(const Sample *s, int64_t matrix, int64_t query, int64_t key) {
    const SgbAttention *a = &s->sizes;
    const int64_t last = query + a->keys - a->queries;
    uint64_t random = s->seed + (uint64_t)((matrix * a->queries + query) * a->keys + key);
    if (s->masking == PADDED)
        return key < (int64_t)((s->seed + 37 * (uint64_t)matrix) % (uint64_t)a->keys) || key > last;
    return s->masking == WINDOW ? key > last || key < last - 21
                                : random_one_in(&random, s->masking == HOLES ? 2 : 30);
}

static void add_mask(Case *c, const Sample *s, SgbAttention *a) {
    a->causal = s->masking == CAUSAL || (s->masking == HOLES && s->seed % 2);
    a->causal_offset = s->seed / 2 % 3 ? a->keys - a->queries : 0;
    if (s->masking <= CAUSAL)
        return;
    a->mask_kind = s->masking == BIASED || s->seed / 6 % 2 ? SGB_MASK_ADDITIVE : SGB_MASK_BOOLEAN;
    a->mask_dtype = s->seed / 12 % 2 ? a->dtype : SGB_F32;
    const int64_t heads = s->masking == BIASED ? a->heads : 1, each = a->queries * a->keys;
    const int size = a->mask_kind == SGB_MASK_BOOLEAN ? 1 : sgb_type_size(a->mask_dtype);
    const float lowest = a->mask_dtype == SGB_F32    ? -0x1.fffffep127F
                         : a->mask_dtype == SGB_BF16 ? -0x1.fep127F
                                                     : -65504.0F;
    a->mask = (SgbHeads){0, heads * each, heads > 1 ? each : 0, a->keys};
    unsigned char *mask = case_input(c, "mask", &a->mask.base, a->batch * heads * each * size, size);
    for (int64_t i = 0; i < a->batch * heads * each && !c->hollow; i++) {
        const bool masked = is_masked(s, i / each, i % each / a->keys, i % a->keys);
        if (size == 1)
            mask[i] = !masked;
        else if (masked || s->masking != BIASED)
            sgb_store(a->mask_dtype, (uintptr_t)(mask + i * size), !masked ? 0 : i % 2 ? lowest : -INFINITY);
        else
            store_value(a->mask_dtype, (uintptr_t)(mask + i * size), VALUES_ORDINARY, false, s->seed,
                        (uint64_t)i);
    }
}

// A window's rows are entries of the batch, or the KV heads of a single entry.
static void narrow(void *descriptor, Window w) {
    SgbAttention *a = descriptor;
    const int64_t group = a->heads / a->key_heads;
    const bool by_head = a->batch == 1;
    SgbHeads *const tensors[] = {&a->k, &a->v, &a->dk, &a->dv, &a->q, &a->out, &a->dout, &a->dq, &a->mask};
    for (size_t i = 0; i < SGB_COUNT(tensors); i++) {
        SgbHeads *t = tensors[i];
        const int size = t != &a->mask                      ? sgb_type_size(a->dtype)
                         : a->mask_kind == SGB_MASK_BOOLEAN ? 1
                                                            : sgb_type_size(a->mask_dtype);
        t->base += (uint64_t)(w.row * size *
                              (!by_head ? t->batch_stride
                               : i < 4  ? t->head_stride
                                        : group * t->head_stride));
    }
    a->statistics += (uint64_t)(8 * w.row * (by_head ? group : a->heads) * a->queries);
    *(by_head ? &a->key_heads : &a->batch) = w.rows;
    a->heads = group * a->key_heads;
}

// The backward pass starts from the forward pass's results.
static void attention_case(Case *c, const Draw *draw, const Sample *s, bool backward) {
    SgbAttention *a = case_start(c, "attention", &s->sizes);
    case_describe(c, "%d x %d/%d heads, %d x %d, head_dim %d and %d, %s, masking %d, skew %d, values %d",
                  (int)a->batch, (int)a->heads, (int)a->key_heads, (int)a->queries, (int)a->keys,
                  (int)a->depth, (int)a->value_depth, type_name(a->dtype), s->masking, s->skew, s->values);
    a->scale = 1 / sqrtf((float)a->depth);
    add(c, s, "q", &a->q, false, a->depth, false);
    add(c, s, "k", &a->k, true, a->depth, false);
    add(c, s, "v", &a->v, true, a->value_depth, false);
    add_mask(c, s, a);
    add(c, s, "out", &a->out, false, a->value_depth, true);
    case_output(c, "statistics", &a->statistics, 8 * a->batch * a->heads * a->queries, 0);
    c->narrow = narrow;
    c->rows = a->batch == 1 ? a->key_heads : a->batch;
    if (!backward)
        return;
    case_advance(c, draw->producer);
    c->operation = sgb_find_operation("attention_backward");
    add(c, s, "dout", &a->dout, false, a->value_depth, false);
    add(c, s, "dq", &a->dq, false, a->depth, true);
    add(c, s, "dk", &a->dk, true, a->depth, true);
    add(c, s, "dv", &a->dv, true, a->value_depth, true);
}

static SgbAttention of_kind(int kind) {
    return (SgbAttention){.dtype = type_of_kind(kind), .tier = tier_of_kind(kind)};
}

static const int64_t HEAD_DIMS[] = {64, 128, 256, 40, 81, 200};

// Infinities and NaNs go only where nothing is masked.
static bool make_random(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int i = draw->index / 2;
    Sample s = {of_kind(i), (Masking)(i / KINDS % MASKINGS)};
    SgbAttention *a = &s.sizes;
    const bool decodes = random_one_in(random, 3);
    a->batch = random_between(random, 1, 2);
    a->key_heads = random_between(random, 1, 2);
    a->heads = a->key_heads * random_between(random, 1, decodes ? 5 : 3);
    a->queries = decodes ? random_between(random, 1, 3) : random_size(random, draw->small ? 4 : 7);
    a->keys = random_one_in(random, 2) ? around(256, i / 7, random) : random_size(random, 8);
    a->depth = HEAD_DIMS[i / KINDS / MASKINGS];
    a->value_depth = random_one_in(random, 4) ? random_between(random, 1, 256) : a->depth;
    s.values = s.masking == UNMASKED      ? random_values(random)
               : random_one_in(random, 4) ? VALUES_TINY
                                          : VALUES_ORDINARY;
    s.skew = random_one_in(random, 4);
    s.seed = random_bits(random);
    attention_case(c, draw, &s, draw->index % 2);
    return true;
}

// M queries of head_dim K on N keys, causal, with 32 heads and 8 KV heads. Single queries come in batches
// of 32.
static const Shape SHAPES[] = {{2048, 64, 2048}, {2048, 128, 2048}, {1, 128, 2048}, {0}};

static bool make_timed(Case *c, Draw *draw) {
    const Shape s = draw->shape;
    const bool backward = draw->index;
    const Sample sample = {{.batch = s.m == 1 ? 32 : 1,
                            .heads = 32,
                            .key_heads = 8,
                            .queries = s.m,
                            .keys = s.n,
                            .depth = s.k,
                            .value_depth = s.k,
                            .dtype = SGB_BF16,
                            .tier = SGB_TIER_TENSOR},
                           CAUSAL,
                           .seed = 2, // which lines the last query up with the last key
                           .timed = true};
    if (backward && s.m == 1)
        return false;
    attention_case(c, draw, &sample, backward);
    const double seen = (double)sgb_min(s.m, s.n), scores = seen * ((double)s.n - (seen - 1) / 2);
    c->label =
        (Label){backward ? "backward" : "forward",
                SGB_BF16,
                SGB_TIER_TENSOR,
                s.m,
                s.k,
                s.n,
                false,
                (backward ? 10.0 : 4.0) * (double)(sample.sizes.batch * sample.sizes.heads * s.k) * scores};
    c->label.bytes = case_bytes(c);
    return true;
}

const Row attention_rows[] = {
    {"masks, in batches", EACH_VARIANT, make_random, 2 * KINDS *MASKINGS *SGB_COUNT(HEAD_DIMS), 23},
    {"every layout and option", EACH_VARIANT, make_any_layout, ATTENTION_CASES, 67},
    {"plain", EACH_VARIANT, make_any_layout, 288, .option = ONLY_PLAIN},
    {"dropout and soft caps", EACH_VARIANT, make_any_layout, 144, .option = ONLY_DROPPED_OR_CAPPED},
    {"long caches", EACH_VARIANT, make_any_layout, 16 * ATTENTION_LAYOUTS, .option = ONLY_LONG_CACHE},
    {"every weight", COMPARED, make_every_weight, 2},
    {"digest", DIGESTED, make_attention_digested, 4 * SCALAR_KINDS *ATTENTION_LAYOUTS,
     .tier = SGB_TIER_SCALAR},
    {"digest", DIGESTED, make_attention_digested, 8 * (KINDS - SCALAR_KINDS) * ATTENTION_LAYOUTS,
     .tier = SGB_TIER_TENSOR},
    {"attention", TIMED, make_timed, 2, .shapes = SHAPES},
    {NULL}};
