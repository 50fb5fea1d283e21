// The arithmetic and the arguments of attention. The host and the device both compile this file.
//
// The queries of all heads that share a KV head are its rows: row r is query r / group of head r % group.
#ifndef SGB_KERNELS_ATTENTION_ARGS_H
#define SGB_KERNELS_ATTENTION_ARGS_H

#include "common/views.h"
#include "rows/formulas.h"

// Keys in a segment of the forward pass, counted from a query's first unmasked key.
enum { SGB_KEY_SEGMENT = 256 };

// The type of a boolean mask, beside the SGB_TYPE_ of an additive one.
enum { SGB_BOOLEAN = -1 };

typedef struct {
    uint64_t base;
    int64_t batch, head, row;
} SgbHeadsView;

// A query's unmasked keys lie from `first` to before `end`, which are both 0 if there are none.
typedef struct {
    SGB_ALIGNED(16) int32_t first;
    int32_t end;
    int32_t plain; // all of those are unmasked, and have nothing added
    int32_t unused;
} SgbKeyRange;

// What the backward pass needs of a row.
typedef struct {
    SgbKeyRange keys;
    float maximum, reciprocal, delta;
} SgbRowFacts;

// A forward pass with few rows runs split-K, by segment: the first two of these, then their sum.
enum { SGB_ALL_SEGMENTS, SGB_SEGMENT_MAXIMA, SGB_SEGMENT_CHAINS };

// The jobs of the support kernel.
enum { SGB_FIND_RANGES, SGB_ADD_SEGMENTS, SGB_GATHER_FACTS };

typedef struct {
    SgbHeadsView out, q, k, v, dout, dq, dk, dv;
    SgbHeadsView mask, ranges; // the second, an SgbKeyRange for each query, only on a GPU and with a mask
    uint64_t normalisers;      // for each query, its largest score and the reciprocal of its weights' sum
    uint64_t facts, maxima, chains; // in the workspace, for each row of each KV head
    int64_t batch;
    int32_t causal_offset; // `keys` if it is not causal
    int32_t num_kv_heads, queries, keys, head_dim, v_head_dim;
    SgbDivisor group;
    int32_t type, mask_type;
    int32_t aligned; // every row that is read starts on 16 bytes, and is whole chunks of 16
    int32_t phase, segments;
    float scale;
} SgbAttentionArgs;

typedef struct {
    int64_t batch;
    int32_t head, query;
} SgbQuery;

// A unit is one KV head of one batch entry.
typedef struct {
    int64_t batch, number;
    int32_t kv_head, rows;
} SgbAttentionUnit;

SGB_INLINE SgbAttentionUnit sgb_attention_unit(const SgbAttentionArgs *args, int64_t number) {
    const SgbAttentionUnit unit = {number / args->num_kv_heads, number,
                                   (int32_t)(number % args->num_kv_heads),
                                   args->queries * (int32_t)args->group.value};
    return unit;
}

SGB_INLINE SgbQuery sgb_query_of(const SgbAttentionArgs *args, const SgbAttentionUnit *unit, int row) {
    const int32_t query = (int32_t)sgb_divide((uint32_t)row, &args->group),
                  group = (int32_t)args->group.value;
    const SgbQuery found = {unit->batch, unit->kv_head * group + row - query * group, query};
    return found;
}

SGB_INLINE uint64_t sgb_query_address(const SgbHeadsView *view, SgbQuery at) {
    return view->base + (uint64_t)(at.batch * view->batch + at.head * view->head + at.query * view->row);
}

SGB_INLINE uint64_t sgb_key_address(const SgbHeadsView *view, const SgbAttentionUnit *unit, int key) {
    return view->base + (uint64_t)(unit->batch * view->batch + unit->kv_head * view->head + key * view->row);
}

SGB_INLINE uint64_t sgb_normaliser_address(const SgbAttentionArgs *args, SgbQuery at) {
    return args->normalisers +
           8 * (uint64_t)((at.batch * args->num_kv_heads * args->group.value + at.head) * args->queries +
                          at.query);
}

SGB_INLINE int sgb_causal_end(const SgbAttentionArgs *args, int query) {
    return sgb_between(query + args->causal_offset + 1, 0, args->keys);
}

// What the mask's row adds to a key's score: minus infinity if that is masked.
SGB_INLINE float sgb_mask_value(int type, uint64_t row, int key) {
    if (type == SGB_BOOLEAN)
        return *(const unsigned char *)sgb_pointer(row + (uint64_t)key) ? 0.0F : -SGB_INFINITY;
    const float value = sgb_load(type, row + (uint64_t)key * (uint64_t)sgb_type_size(type));
    const float lowest = type == SGB_TYPE_F32    ? -0x1.fffffep127F
                         : type == SGB_TYPE_BF16 ? -0x1.fep127F
                                                 : -65504.0F;
    return value <= lowest ? -SGB_INFINITY : value + 0.0F;
}

// Likewise for any key. `row` is read only if the range is not plain.
SGB_INLINE float sgb_added_to(const SgbAttentionArgs *args, const SgbKeyRange *range, uint64_t row, int key) {
    return key < range->first || key >= range->end ? -SGB_INFINITY
           : range->plain                          ? 0.0F
                                                   : sgb_mask_value(args->mask_type, row, key);
}

// `chain` is the query times the key.
SGB_INLINE float sgb_score(float chain, float scale, float added) {
    return added == -SGB_INFINITY ? added : fmaf(chain, scale, added);
}

// In the backward pass, a key's probability, and the gradient of its score. `along` is dout times its value.
SGB_INLINE float sgb_probability(const SgbRowFacts *facts, float chain, float scale, float added) {
    return added == -SGB_INFINITY ? 0.0F
                                  : sgb_exp(fmaf(chain, scale, added) - facts->maximum) * facts->reciprocal;
}

SGB_INLINE float sgb_score_gradient(const SgbRowFacts *facts, float probability, float along, float added) {
    return added == -SGB_INFINITY ? 0.0F : probability * (along - facts->delta);
}

SGB_INLINE void sgb_store_normaliser(const SgbAttentionArgs *args, SgbQuery at, float maximum,
                                     float reciprocal) {
    if (args->normalisers) {
        sgb_store(SGB_TYPE_F32, sgb_normaliser_address(args, at), maximum);
        sgb_store(SGB_TYPE_F32, sgb_normaliser_address(args, at) + 4, reciprocal);
    }
}

#endif
