// The arithmetic and the arguments of scoring and sampling. The host and the device both compile this file.
#ifndef SGB_KERNELS_TOKENS_ARGS_H
#define SGB_KERNELS_TOKENS_ARGS_H

#include "common/elementary.h"
#include "common/philox.h"
#include "common/views.h"

// A `grad` makes it the backward pass, whose `out` is the logits' gradient.
typedef struct {
    SgbView logits;
    uint64_t out, tokens, statistics, grad;
    int32_t all_rows, vocabulary;
    SgbDivisor rows; // of one entry of the batch
    float temperature;
    int32_t depth;         // on a GPU: a thread folds 4 << depth runs
    uint64_t temperatures; // optional, for the forward pass
} SgbLogProbArgs;

SGB_INLINE float sgb_temperature_of(const SgbLogProbArgs *args, uint32_t row) {
    const float given =
        args->temperatures ? sgb_load(SGB_TYPE_F32, args->temperatures + 4ULL * row) : args->temperature;
    return given == 0.0F ? 1.0F : given;
}

SGB_INLINE uint64_t sgb_logits_of(const SgbLogProbArgs *args, uint32_t row) {
    const uint32_t entry = sgb_divide(row, &args->rows);
    return sgb_address(&args->logits, entry, row - entry * args->rows.value, 0);
}

SGB_INLINE int64_t sgb_integer_at(uint64_t array, int64_t index) {
    return ((const int64_t *)sgb_pointer(array))[index];
}

// Dividing by 1 would only take time.
SGB_INLINE void sgb_divide_all(float *values, int count, float temperature) {
    if (temperature != 1.0F)
        for (int i = 0; i < count; i++)
            values[i] /= temperature;
}

// `centre` is the largest logit over the temperature, and `total` the sum of the exponentials about that.
SGB_INLINE void sgb_store_log_prob(const SgbLogProbArgs *args, uint32_t row, float centre, float total) {
    const int64_t token = sgb_integer_at(args->tokens, row);
    const float logarithm = sgb_log(total);
    float result = token < 0 ? 0.0F : SGB_NAN;
    if (token >= 0 && token < args->vocabulary) {
        const float logit =
            sgb_load(args->logits.type, sgb_logits_of(args, row) + (uint64_t)(token * args->logits.column));
        result = logit / sgb_temperature_of(args, row) - centre - logarithm;
    }
    sgb_store(SGB_TYPE_F32, args->out + 4ULL * row, result);
    if (args->statistics) {
        sgb_store(SGB_TYPE_F32, args->statistics + 8ULL * row, centre);
        sgb_store(SGB_TYPE_F32, args->statistics + 8ULL * row + 4, logarithm);
    }
}

// What the backward pass needs of a row. The token is -1 if the row is ignored.
typedef struct {
    float centre, logarithm, grad;
    int32_t token;
} SgbScored;

SGB_INLINE SgbScored sgb_scored(const SgbLogProbArgs *args, uint32_t row) {
    const int64_t token = sgb_integer_at(args->tokens, row);
    const SgbScored scored = {sgb_load(SGB_TYPE_F32, args->statistics + 8ULL * row),
                              sgb_load(SGB_TYPE_F32, args->statistics + 8ULL * row + 4),
                              token < args->vocabulary ? sgb_load(SGB_TYPE_F32, args->grad + 4ULL * row)
                                                       : SGB_NAN,
                              token < 0                  ? -1
                              : token < args->vocabulary ? (int32_t)token
                                                         : 0};
    return scored;
}

// Of a logit that has been divided by the temperature.
SGB_INLINE float sgb_logit_gradient(const SgbScored *row, int column, float x) {
    return fmaf(-sgb_exp(x - row->centre - row->logarithm), row->grad,
                column == row->token ? row->grad : 0.0F);
}

// top_k and top_p are 0 where they keep all.
typedef struct {
    float temperature, top_p;
    int32_t top_k;
} SgbSampling;

// On a GPU a row goes through phases. Selecting takes one for each byte of a rank that its type can set.
enum {
    SGB_FIND_LARGEST,
    SGB_BY_COUNT,
    SGB_BY_WEIGHT = SGB_BY_COUNT + 4,
    SGB_WEIGH = SGB_BY_WEIGHT + 4,
    SGB_DRAW
};

typedef struct {
    SgbView logits;
    uint64_t tokens, seeds, positions, temperatures, top_ps, top_ks;
    int32_t rows, vocabulary;
    SgbSampling sampling;
    // Where blocks share a row, a launch takes one phase. It reads what the last one left for each row.
    int32_t parts, phase, last_phase;
    uint64_t left, leaves;
} SgbSampleArgs;

// A value out of range makes the temperature a NaN, with which nothing can be sampled.
SGB_INLINE SgbSampling sgb_sampling_of(const SgbSampleArgs *args, int64_t row) {
    const int64_t top_k = args->top_ks ? sgb_integer_at(args->top_ks, row) : args->sampling.top_k;
    SgbSampling own = args->sampling;
    if (args->temperatures)
        own.temperature = sgb_load(SGB_TYPE_F32, args->temperatures + 4 * (uint64_t)row);
    if (args->top_ps)
        own.top_p = sgb_load(SGB_TYPE_F32, args->top_ps + 4 * (uint64_t)row);
    if (!(own.temperature >= 0.0F && own.temperature < SGB_INFINITY && own.top_p >= 0.0F &&
          own.top_p <= 1.0F && top_k >= 0))
        own.temperature = SGB_NAN;
    own.top_k = top_k < args->vocabulary ? (int32_t)top_k : 0;
    own.top_p = own.top_p < 1.0F ? own.top_p : 0.0F;
    return own;
}

SGB_INLINE int sgb_rank_bytes(int type) {
    return type == SGB_TYPE_F32 ? 4 : type == SGB_TYPE_F16 ? 3 : 2;
}

SGB_INLINE int sgb_has_phase(int phase, int type, int by_count, int by_weight) {
    return phase < SGB_BY_COUNT || phase >= SGB_WEIGH ||
           ((phase < SGB_BY_WEIGHT ? by_count : by_weight) &&
            (phase - SGB_BY_COUNT) % 4 < sgb_rank_bytes(type));
}

// Orders numbers as unsigned integers do.
SGB_INLINE uint32_t sgb_rank_of(float x) {
    const uint32_t bits = sgb_to_bits(x + 0.0F);
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

SGB_INLINE float sgb_log_weight(float temperature, float largest, float x) {
    return temperature != 0.0F ? x / temperature - largest / temperature
           : x == largest      ? 0.0F
                               : -SGB_INFINITY;
}

// Weights are integers, so the order of their sums cannot show. The largest logit has 2^38.
SGB_INLINE uint64_t sgb_weight_from(float log_weight) {
    return (uint64_t)(sgb_exp(log_weight) * 0x1p38F);
}

SGB_INLINE uint64_t sgb_token_weight(const SgbSampling *own, float largest, float x) {
    return own->temperature == 0.0F ? (uint64_t)(x == largest) << 38
                                    : sgb_weight_from(sgb_log_weight(own->temperature, largest, x));
}

SGB_INLINE int sgb_can_sample(const SgbSampling *own, float largest) {
    return fabsf(own->temperature == 0.0F ? largest : largest / own->temperature) < SGB_INFINITY;
}

// The weight that top_p keeps at least.
SGB_INLINE uint64_t sgb_kept_weight(const SgbSampling *own, uint64_t total) {
    const uint64_t share = (uint64_t)((double)total * (double)own->top_p);
    return share ? share : 1;
}

// The token is the first whose running sum of weights is above this.
SGB_INLINE uint64_t sgb_drawn_weight(const SgbSampleArgs *args, const SgbSampling *own, int64_t row,
                                     uint64_t total) {
    const uint64_t position = (uint64_t)sgb_integer_at(args->positions, row);
    const SgbWords counter = {{(uint32_t)position, (uint32_t)(position >> 32), 0, 0}};
    const SgbWords words = sgb_philox((uint64_t)sgb_integer_at(args->seeds, row), counter);
    const double fraction = (double)((uint64_t)words.at[0] << 21 | words.at[1] >> 11) * 0x1p-53;
    const uint64_t drawn = own->temperature == 0.0F ? 0 : (uint64_t)(fraction * (double)total);
    return drawn < total ? drawn : total - 1;
}

// Radix selection finds, a byte at a time, the highest rank at and above which tokens weigh `wanted`.
enum { SGB_RADIX = 256 };
typedef struct {
    uint32_t rank;
    uint64_t wanted;
} SgbSelection;

// What a row's blocks know alike after a phase.
typedef struct {
    SgbSelection selection;
    float largest;
    uint32_t least_rank; // that is kept
} SgbSampleState;

// A launch leaves that for a row, and then SGB_RADIX sums for each of its parts.
enum { SGB_SAMPLE_STATE_BYTES = 32 };

SGB_INLINE int64_t sgb_left_bytes(int parts) {
    return SGB_SAMPLE_STATE_BYTES + 8LL * SGB_RADIX * parts;
}

#endif
