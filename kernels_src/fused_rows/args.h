// The arguments of the fused row operations. The host and the device both compile this file.
#ifndef SGB_KERNELS_FUSED_ROWS_ARGS_H
#define SGB_KERNELS_FUSED_ROWS_ARGS_H

#include "rope/args.h"
#include "rows/formulas.h"

enum { SGB_NORM_TERMS = 3, SGB_MOST_MIXED = 16 };

typedef struct {
    SgbRowArgs row; // whose `out` is the norm's result in either pass
    uint64_t addend, sum, cos, sin;
    uint64_t grads[SGB_NORM_TERMS], residual_grad, dx;
    uint64_t dparameters[2]; // of the weight and the bias. A kernel leaves its partial sums there.
    SgbDivisor heads, positions;
    int32_t depth; // a team takes 1 << depth rows
} SgbFusedNormArgs;

typedef struct {
    uint64_t dparameters[2], partials[2]; // the second are f32 [count, length]
    int32_t count, length, type;
    int32_t depth; // a thread folds 4 << depth of them
} SgbFinishArgs;

// Where a row's tables start, in bytes.
SGB_INLINE uint64_t sgb_table_offset(const SgbFusedNormArgs *args, int64_t row) {
    const uint32_t token = sgb_divide((uint32_t)row, &args->heads);
    return (uint64_t)(token - sgb_divide(token, &args->positions) * args->positions.value) *
           (uint64_t)(2 * args->row.length);
}

// A `grad` makes it the backward pass, whose `out` is the results' gradient.
typedef struct {
    uint64_t out, results, places, weights, grad, dweights;
    int32_t tokens, top_k, length, type, weight_type;
    int32_t depth; // backward, a thread folds 4 << depth runs
} SgbMixingArgs;

// Of a choice's row of results, in bytes, or -1.
SGB_INLINE int64_t sgb_mixed_offset(const SgbMixingArgs *args, int64_t choice) {
    const int64_t place = ((const int64_t *)sgb_pointer(args->places))[choice];
    return place >= 0 && place < (int64_t)args->tokens * args->top_k ? 2 * place * args->length : -1;
}

#endif
