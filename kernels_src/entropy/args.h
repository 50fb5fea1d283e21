// The arithmetic and the arguments of a row's entropy. The host and the device both compile this file.
#ifndef SGB_KERNELS_ENTROPY_ARGS_H
#define SGB_KERNELS_ENTROPY_ARGS_H

#include "common/elementary.h"

// Column i is added to chain i % SGB_ENTROPY_CHAINS of each sum. The chains are then folded by halves.
enum { SGB_ENTROPY_CHAINS = 2048, SGB_ENTROPY_SUMS = 3 };

typedef struct {
    uint64_t out, likeliest, logits, statistics;
    int32_t rows, vocabulary, type;
    float temperature;
} SgbEntropyArgs;

// As sgb_log_probs left them: the largest logit over the temperature, and the logarithm of the total.
typedef struct {
    float centre, logarithm;
} SgbRowScale;

SGB_INLINE SgbRowScale sgb_row_scale(const SgbEntropyArgs *args, int64_t row) {
    const SgbRowScale scale = {sgb_load(SGB_TYPE_F32, args->statistics + 8 * (uint64_t)row),
                               sgb_load(SGB_TYPE_F32, args->statistics + 8 * (uint64_t)row + 4)};
    return scale;
}

// Of a logit that has been divided by the temperature. A token that cannot be drawn adds no entropy.
SGB_INLINE void sgb_add_to_entropy(SgbRowScale scale, float x, float *entropy, float *squares, float *total) {
    const float score = x - scale.centre - scale.logarithm, probability = sgb_exp(score);
    *entropy = fmaf(-probability, score < -128.0F ? -128.0F : score, *entropy);
    *squares = fmaf(probability, probability, *squares);
    *total += x;
}

// Without a likeliest token, all bits are set.
SGB_INLINE void sgb_store_entropy(const SgbEntropyArgs *args, int64_t row, float entropy, float squares,
                                  float total, uint32_t likeliest) {
    const uint64_t out = args->out + 4ULL * SGB_ENTROPY_SUMS * (uint64_t)row;
    sgb_store(SGB_TYPE_F32, out, entropy);
    sgb_store(SGB_TYPE_F32, out + 4, squares);
    sgb_store(SGB_TYPE_F32, out + 8, total / (float)args->vocabulary);
    ((int64_t *)sgb_pointer(args->likeliest))[row] = (int32_t)likeliest;
}

#endif
