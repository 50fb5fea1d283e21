// sgb verify's checks of attention.
#include <stdio.h>

#include "base/sizes.h"
#include "verify.h"

PLANNER(attention)
PLANNER(attention_backward)

typedef enum { UNMASKED, CAUSAL, PADDED, WINDOW, HOLES, BIASED, MASKINGS } Masking;

typedef struct {
    SgbAttention sizes; // with its type and its tier
    Masking masking;
    Values values;
    int skew; // elements before each buffer and after each row
    uint64_t seed;
} Sample;

// Heads lie side by side in each position, as a projection leaves them.
static void *add(Twin *twin, const Sample *s, const char *name, SgbHeads *at, bool of_keys, int64_t width,
                 bool written) {
    const SgbAttention *a = &s->sizes;
    const int64_t heads = of_keys ? a->key_heads : a->heads, positions = of_keys ? a->keys : a->queries,
                  pitch = width + s->skew;
    const int size = sgb_type_size(a->dtype);
    *at = (SgbHeads){0, positions * heads * pitch, pitch, heads * pitch};
    void *first = (written ? twin_output : twin_input)(
        twin, name, &at->base, span_bytes(a->batch * positions * heads, width, pitch, size), size * s->skew);
    if (!written)
        fill_matrix(first, a->dtype, a->batch * positions * heads, width, pitch, s->values,
                    s->seed + (uint64_t)twin->count);
    return first;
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

static void add_mask(Twin *twin, const Sample *s, SgbAttention *a) {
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
    unsigned char *mask = twin_input(twin, "mask", &a->mask.base, a->batch * heads * each * size, size);
    for (int64_t i = 0; i < a->batch * heads * each; i++) {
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

static void add_forward(Twin *twin, const Sample *s, SgbAttention *a) {
    snprintf(twin->about, sizeof twin->about,
             "%d x %d/%d heads, %d x %d, depths %d %d, %s, masking %d, skew %d, values %d", (int)a->batch,
             (int)a->heads, (int)a->key_heads, (int)a->queries, (int)a->keys, (int)a->depth,
             (int)a->value_depth, type_name(a->dtype), s->masking, s->skew, s->values);
    a->size = sizeof *a;
    a->scale = 1 / sqrtf((float)a->depth);
    add(twin, s, "q", &a->q, false, a->depth, false);
    add(twin, s, "k", &a->k, true, a->depth, false);
    add(twin, s, "v", &a->v, true, a->value_depth, false);
    add_mask(twin, s, a);
    add(twin, s, "out", &a->out, false, a->value_depth, true);
    twin_output(twin, "statistics", &a->statistics, 8 * a->batch * a->heads * a->queries, 0);
}

static void check(Verifier *verifier, const Sample *s) {
    SgbAttention a = s->sizes;
    Twin twin = {plan_attention, &a};
    add_forward(&twin, s, &a);
    verify_twin(verifier, &twin);

    // The backward pass starts from the reference's forward results.
    add_forward(&twin, s, &a);
    twin_expect(&twin, verifier->reference);
    for (TwinBuffer *buffer = twin.buffers + twin.count - 2; buffer < twin.buffers + twin.count; buffer++)
        memcpy(buffer->first, buffer->expected, buffer->bytes);
    twin.plan = plan_attention_backward;
    add(&twin, s, "dout", &a.dout, false, a.value_depth, false);
    add(&twin, s, "dq", &a.dq, false, a.depth, true);
    add(&twin, s, "dk", &a.dk, true, a.depth, true);
    add(&twin, s, "dv", &a.dv, true, a.value_depth, true);
    verify_twin(verifier, &twin);
}

// One of the five pairs of a type and a tier.
static SgbAttention of_kind(int kind) {
    return (SgbAttention){.dtype = kind < 3 ? kind : kind - 2,
                          .tier = kind < 3 ? SGB_TIER_SCALAR : SGB_TIER_TENSOR};
}

// Infinities and NaNs go only where nothing is masked.
void verify_attention(Verifier *verifier) {
    static const int64_t DEPTHS[] = {64, 128, 256, 40, 81, 200};
    uint64_t *random = &verifier->random;
    const int trials = 5 * SGB_COUNT(DEPTHS) * MASKINGS;
    for (int i = 0; i < trials; i++) {
        Sample s = {of_kind(i % 5), (Masking)(i / 5 % MASKINGS)};
        SgbAttention *a = &s.sizes;
        const bool decodes = random_one_in(random, 3);
        a->batch = random_between(random, 1, 2);
        a->key_heads = random_between(random, 1, 2);
        a->heads = a->key_heads * random_between(random, 1, decodes ? 5 : 3);
        a->queries = decodes ? random_between(random, 1, 3) : random_size(random, 7);
        a->keys = random_one_in(random, 2) ? around(256, i / 7, random) : random_size(random, 8);
        a->depth = DEPTHS[i / 5 / MASKINGS];
        a->value_depth = random_one_in(random, 4) ? random_between(random, 1, 256) : a->depth;
        s.values = s.masking == UNMASKED      ? random_values(random)
                   : random_one_in(random, 4) ? VALUES_TINY
                                              : VALUES_ORDINARY;
        s.skew = random_one_in(random, 4);
        s.seed = random_bits(random);
        show_progress("verifying", "attention", i, trials);
        check(verifier, &s);
    }
}

static void digest(Verifier *verifier, int first_kind, int kinds) {
    for (int i = 0; i < kinds * MASKINGS; i++) {
        Sample s = {of_kind(first_kind + i / MASKINGS), (Masking)(i % MASKINGS), .seed = 101 * (uint64_t)i};
        SgbAttention *a = &s.sizes;
        a->batch = a->key_heads = 1;
        a->heads = 2;
        a->queries = 9;
        a->keys = 290;
        a->depth = 24;
        a->value_depth = 17;
        check(verifier, &s);
    }
}

void digest_scalar_attention(Verifier *verifier) {
    digest(verifier, 0, 3);
}

void digest_tensor_attention(Verifier *verifier) {
    digest(verifier, 3, 2);
}
