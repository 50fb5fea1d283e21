// The arguments of routing and of mixing experts' results, and the arithmetic of both. The host and the
// device both compile this file.
#ifndef SGB_KERNELS_DECODING_EXPERTS_H
#define SGB_KERNELS_DECODING_EXPERTS_H

#include "decoding/sums.h"

enum { SGB_MOST_EXPERTS = 512, SGB_MOST_CHOSEN = 16, SGB_MIXING_THREADS = 128 };

typedef struct {
    uint64_t weights, indices, logits;
    int64_t rows;
    int32_t experts, top_k, type, weight_type, normalize;
} SgbRouteArgs;

// The greatest is chosen first, and of equals the earliest. None is 0.
SGB_INLINE uint32_t sgb_rank_of(float probability) {
    return probability != probability ? 0x80000000U : sgb_to_bits(probability) + 1;
}

typedef struct {
    uint64_t out, indices, weights, residual;
    uint64_t results; // [rows, top_k, k]. An expert that a row names twice has its result at the first.
    int32_t rows, k, experts, top_k, type, weight_type;
} SgbMixArgs;

// Which of its results a row's choice is, or -1 if there is no such expert.
SGB_INLINE int sgb_result_of(const SgbMixArgs *args, int row, int choice) {
    const int64_t *chosen = (const int64_t *)sgb_pointer(args->indices) + (int64_t)row * args->top_k;
    int first = choice;
    SGB_UNROLL
    for (int i = SGB_MOST_CHOSEN - 1; i >= 0; i--)
        first = i < choice && chosen[i] == chosen[choice] ? i : first;
    return chosen[choice] >= 0 && chosen[choice] < args->experts ? first : -1;
}

SGB_INLINE float sgb_weighted(const SgbMixArgs *args, int type, float result, float weight) {
    return args->weight_type == type ? sgb_rounded_to(type, result * weight) : result * weight;
}

SGB_INLINE float sgb_mixed(const SgbMixArgs *args, int type, float *terms, float residual) {
    const float sum = sgb_sum_few(terms, SGB_MOST_CHOSEN);
    return args->residual ? sgb_rounded_to(type, sum) + residual : sum;
}

#endif
