// The arithmetic of attention, which docs/ops/attention.md states. The host and the device
// both compile this file.
#ifndef SGB_KERNELS_ATTENTION_ORDER_H
#define SGB_KERNELS_ATTENTION_ORDER_H

#include "attention/args.h"
#include "common/philox.h"

enum { SGB_KEY_SEGMENT = 1024 };

#define SGB_LOG2E 0x1.715476p0F
// Adding it rounds a number below 4096 to a multiple of 2^-10.
#define SGB_GRID 12288.0F

// Keys in a block, for the wider of the two head_dims.
SGB_INLINE int sgb_key_block(int width) {
    return width > 128 ? 64 : 128;
}

// c: a score times this is a power of two's exponent.
SGB_INLINE float sgb_exponent_scale(const SgbAttentionArgs *args) {
    return args->unit * SGB_LOG2E;
}

// Beside f16's rounding the grid would show: it made errors 1.26 times FlashAttention's.
SGB_INLINE int sgb_uses_grid(const SgbAttentionArgs *args) {
    return args->on_tensor_cores && args->type == SGB_TYPE_BF16;
}

// For a multiple of 2^-10. No such power lies near enough to a tie for the approximation to show once it is
// rounded to bf16 or to 11 bits, as it must be.
SGB_INLINE float sgb_exp2_on_grid(float y) {
#ifdef __CUDACC_RTC__
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(y));
    return y;
#else
    return sgb_exp2(y);
#endif
}

// For a power on the grid. The product is rounded 13 places higher, where 8192 times the value is exact.
SGB_INLINE float sgb_round_to_11_bits(float value) {
    return fmaf(value, -8192.0F, value * 8193.0F);
}

// ---- Scores

// What changes a chain besides the mask. Scores stay in the chain's units, so adding zero changes nothing.
typedef struct {
    float prescale, per_unit, cap, per_cap;
} SgbScoring;

SGB_INLINE int sgb_changes_scores(const SgbAttentionArgs *args) {
    return args->prescale != 1.0F || args->softcap != 0.0F || args->alibi_slopes;
}

SGB_INLINE SgbScoring sgb_scoring(const SgbAttentionArgs *args) {
    SgbScoring scoring = {args->prescale, 1.0F / args->unit, 0.0F, 0.0F};
    if (args->softcap != 0.0F) {
        scoring.cap = args->softcap / args->unit;
        scoring.per_cap = args->unit / args->softcap;
    }
    return scoring;
}

typedef struct {
    float value;
    float cap_slope; // the soft cap's derivative
    int masked;
} SgbScore;

SGB_INLINE SgbScore sgb_capped(const SgbScoring *scoring, SgbScore score) {
    const float capped = sgb_tanh(score.value * scoring->per_cap);
    score.value = capped * scoring->cap;
    score.cap_slope = fmaf(-capped, capped, 1.0F);
    return score;
}

SGB_INLINE SgbScore sgb_score(const SgbAttentionArgs *args, const SgbScoring *scoring, const SgbSequence *s,
                              SgbRow row, const SgbVisible *visible, int key, float chain) {
    const float added = sgb_added(args, s, row, visible, key);
    SgbScore score = {chain * scoring->prescale, 1.0F, added == -SGB_INFINITY};
    if (args->softcap != 0.0F)
        score = sgb_capped(scoring, score);
    if (args->alibi_slopes) {
        const float slope =
            ((const float *)sgb_pointer(args->alibi_slopes))[s->number * args->alibi_stride + row.head];
        score.value =
            fmaf(-slope * scoring->per_unit, fabsf((float)(row.query + s->diagonal - key)), score.value);
    }
    score.value = score.masked ? added : fmaf(added, scoring->per_unit, score.value);
    return score;
}

// ---- The forward pass

SGB_INLINE float sgb_raised_maximum(float maximum, float top_score, float c) {
    return sgb_fmax(maximum, ceilf(top_score * c));
}

// 2^(from - to), for whole numbers with from <= to. It is 0 below 2^-126, and between two infinities.
SGB_INLINE float sgb_rescaling(float from, float to) {
    return sgb_from_bits((uint32_t)(int32_t)sgb_fmax(0.0F, from - to + 127.0F) << 23);
}

// From here on, a fused step could not subtract the maximum exactly. sgb_far_score() comes first, and then
// the scale is 1 and the maximum 0.
SGB_INLINE int sgb_is_far(float maximum) {
    return fabsf(maximum) >= 0x1p22F && maximum != -SGB_INFINITY;
}

SGB_INLINE float sgb_far_score(float score, float c, float maximum) {
    return score * c - maximum;
}

SGB_INLINE float sgb_near_maximum(float maximum) {
    return fabsf(maximum) >= 0x1p22F ? 0.0F : maximum;
}

// Before it is rounded to the type.
SGB_INLINE float sgb_weight(int on_grid, float score, float c, float near_maximum) {
    return on_grid ? sgb_exp2_on_grid(fmaf(score, c, SGB_GRID - near_maximum) - SGB_GRID)
                   : sgb_exp2(fmaf(score, c, -near_maximum));
}

// A query's M and L, over the segments so far.
typedef struct {
    float maximum, sum;
} SgbTotal;

typedef struct {
    float old, fresh;
} SgbMerge;

SGB_INLINE float sgb_sink_exponent(const SgbAttentionArgs *args, int head) {
    return args->sinks ? ((const float *)sgb_pointer(args->sinks))[head] * SGB_LOG2E : -SGB_INFINITY;
}

SGB_INLINE SgbTotal sgb_first_total(const SgbAttentionArgs *args, int head) {
    const float sink = sgb_sink_exponent(args, head);
    SgbTotal total = {sgb_raised_maximum(-SGB_INFINITY, sink, 1.0F), 0.0F};
    if (sink != -SGB_INFINITY)
        total.sum = sgb_exp2(sink - total.maximum);
    return total;
}

SGB_INLINE float sgb_merged(SgbMerge by, float old, float fresh) {
    return fmaf(fresh, by.fresh, old * by.old);
}

// Takes in a segment, and gives the factors for sgb_merged() on its outputs.
SGB_INLINE SgbMerge sgb_merge(SgbTotal *total, SgbTotal segment) {
    const float both = sgb_fmax(total->maximum, segment.maximum);
    const SgbMerge by = {sgb_rescaling(total->maximum, both), sgb_rescaling(segment.maximum, both)};
    total->maximum = both;
    total->sum = sgb_merged(by, total->sum, segment.sum);
    return by;
}

SGB_INLINE float sgb_dropout_scale(const SgbAttentionArgs *args) {
    return args->dropout < 1.0F ? 1.0F / (1.0F - args->dropout) : 0.0F;
}

SGB_INLINE float sgb_reciprocal_sum(SgbTotal total) {
    return total.sum == 0.0F ? 0.0F : 1.0F / total.sum;
}

SGB_INLINE float sgb_output_factor(const SgbAttentionArgs *args, SgbTotal total) {
    return sgb_reciprocal_sum(total) * sgb_dropout_scale(args);
}

// Of a sum of weights, which is above a quarter.
SGB_INLINE float sgb_log2_sum(float sum) {
    return fmaf(sgb_log(4.0F * sum), SGB_LOG2E, -2.0F);
}

SGB_INLINE void sgb_store_total(const SgbAttentionArgs *args, int64_t number, SgbTotal total) {
    if (args->statistics) {
        sgb_store(SGB_TYPE_F32, args->statistics + 8 * (uint64_t)number, total.maximum + 0.0F);
        sgb_store(SGB_TYPE_F32, args->statistics + 8 * (uint64_t)number + 4, total.sum + 0.0F);
    }
    if (args->lse)
        sgb_store(SGB_TYPE_F32, args->lse + 4 * (uint64_t)number,
                  total.sum == 0.0F ? SGB_INFINITY
                                    : (total.maximum + sgb_log2_sum(total.sum)) * 0x1.62e43p-1F);
}

// ---- Split-K

// The number, among the query's own, of the segment that holds `key`. It is negative before the first.
SGB_INLINE int sgb_segment_of(const SgbVisible *visible, int key) {
    const int first = sgb_block_start(visible->first, visible->origin, SGB_KEY_SEGMENT);
    return key < first ? -1 : (int)((uint32_t)(key - first) / SGB_KEY_SEGMENT);
}

SGB_INLINE int sgb_count_segments(const SgbVisible *visible) {
    return visible->first < visible->end ? sgb_segment_of(visible, visible->end - 1) + 1 : 0;
}

// In the workspace a segment is its maximum, its sum and its outputs.
SGB_INLINE int sgb_segment_bytes(const SgbAttentionArgs *args) {
    return 4 * (args->v_head_dim + 2);
}

SGB_INLINE uint64_t sgb_first_segment(const SgbAttentionArgs *args, int64_t row_number) {
    return args->partials + (uint64_t)(row_number * (args->splits * sgb_segment_bytes(args)));
}

// ---- Dropout

// One draw serves the eight keys of a query that mma.sync gives to one lane. Start with `fresh` set.
typedef struct {
    int fresh;
    SgbWords counter, drawn;
} SgbDraws;

SGB_INLINE SgbWords sgb_dropout_counter(const SgbSequence *s, SgbRow row, int origin, int key) {
    const SgbWords counter = {{(uint32_t)(key - origin) & ~0x19U,
                               (uint32_t)(row.query + s->diagonal - origin), (uint32_t)row.head,
                               (uint32_t)s->number}};
    return counter;
}

// A weight is dropped if its 16 bits are below this.
SGB_INLINE uint32_t sgb_dropout_threshold(const SgbAttentionArgs *args) {
    return (uint32_t)(args->dropout * 65536.0F);
}

SGB_INLINE int sgb_is_dropped(const SgbAttentionArgs *args, SgbDraws *draws, const SgbSequence *s, SgbRow row,
                              int origin, int key) {
    const uint32_t position = (uint32_t)(key - origin);
    const SgbWords counter = sgb_dropout_counter(s, row, origin, key);
    if (draws->fresh || counter.at[0] != draws->counter.at[0] || counter.at[1] != draws->counter.at[1] ||
        counter.at[2] != draws->counter.at[2])
        draws->drawn = sgb_philox(*(const uint64_t *)sgb_pointer(args->dropout_seed), counter);
    draws->fresh = 0;
    draws->counter = counter;
    const uint32_t *words = draws->drawn.at;
    const uint32_t word =
        position & 16 ? (position & 8 ? words[3] : words[2]) : (position & 8 ? words[1] : words[0]);
    return (word >> position % 2 * 16 & 0xFFFFU) < sgb_dropout_threshold(args);
}

// ---- The backward pass

typedef struct {
    SgbVisible visible;
    float maximum;
    float normaliser; // on the grid, what is added to an exponent; otherwise 1 / L
    float delta;
    int32_t starts_run; // the blocks of dk's and dv's chains are counted afresh from this query
} SgbQueryFacts;

// It also writes the query's term of the sinks' gradient. `delta` is dout times out.
SGB_INLINE SgbQueryFacts sgb_query_facts(const SgbAttentionArgs *args, const SgbSequence *s, SgbRow row,
                                         float delta) {
    const int64_t number = sgb_row_number(args, s, row);
    const float *saved = (const float *)sgb_pointer(args->statistics) + 2 * number;
    const SgbTotal total = {saved[0], saved[1]};
    const SgbRow before = {row.head, row.query - (row.query > 0)};
    SgbQueryFacts facts = {sgb_visible(args, s, row), total.maximum, sgb_reciprocal_sum(total), delta, 0};
    facts.starts_run = args->mask.base && (sgb_visible(args, s, before).origin != facts.visible.origin ||
                                           (s->queries == s->keys && row.query == facts.visible.origin));
    if (args->dsinks) {
        const float sink = sgb_sink_exponent(args, row.head);
        const float weight = sink == -SGB_INFINITY ? 0.0F : sgb_exp2(sink - total.maximum) * facts.normaliser;
        sgb_store(SGB_TYPE_F32, args->dsinks + 4 * (uint64_t)number, 0.0F - weight * delta);
    }
    if (sgb_uses_grid(args))
        facts.normaliser =
            SGB_GRID - sgb_near_maximum(total.maximum) - (total.sum == 0.0F ? 0.0F : sgb_log2_sum(total.sum));
    return facts;
}

SGB_INLINE float sgb_probability(int on_grid, float score, float c, float near_maximum, float normaliser) {
    return on_grid ? sgb_round_to_11_bits(sgb_exp2_on_grid(fmaf(score, c, normaliser) - SGB_GRID))
                   : sgb_exp2(fmaf(score, c, -near_maximum)) * normaliser;
}

// The factors of one key in the chains of dv and of dq and dk, and the gradient of its bias.
typedef struct {
    float p, ds, dbias;
} SgbTerms;

// `along` is dout times the key's value.
SGB_INLINE float sgb_score_term(const SgbQueryFacts *facts, float p, float along) {
    return p * (along - facts->delta);
}

// For a key that is visible and plain, of a query that is not far.
SGB_INLINE SgbTerms sgb_plain_terms(int on_grid, const SgbQueryFacts *facts, float c, float chain,
                                    float along) {
    const float p = sgb_probability(on_grid, chain, c, sgb_near_maximum(facts->maximum), facts->normaliser);
    const SgbTerms terms = {p, sgb_score_term(facts, p, along), 0.0F};
    return terms;
}

// For any maximum.
SGB_INLINE float sgb_far_probability(int on_grid, const SgbQueryFacts *facts, float c, float score) {
    const int far = sgb_is_far(facts->maximum);
    return sgb_probability(on_grid, far ? sgb_far_score(score, c, facts->maximum) : score, far ? 1.0F : c,
                           sgb_near_maximum(facts->maximum), facts->normaliser);
}

SGB_INLINE SgbTerms sgb_terms(const SgbAttentionArgs *args, int on_grid, const SgbQueryFacts *facts,
                              SgbScore score, float along, int dropped, float dropout_scale) {
    const float p = sgb_far_probability(on_grid, facts, sgb_exponent_scale(args), score.value);
    SgbTerms terms = {p, sgb_score_term(facts, p, dropped ? 0.0F : along * dropout_scale), 0.0F};
    terms.dbias = terms.ds + 0.0F;
    terms.ds *= score.cap_slope;
    terms.p = dropped ? 0.0F : terms.p;
    if (score.masked)
        terms.p = terms.ds = terms.dbias = 0.0F;
    return terms;
}

#endif
