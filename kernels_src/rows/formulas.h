// The arithmetic and the arguments of the row operations. The host and the device both compile this file.
//
// An operation makes up to two passes that each reduce a row to one number, and then finishes its elements.
#ifndef SGB_KERNELS_ROWS_FORMULAS_H
#define SGB_KERNELS_ROWS_FORMULAS_H

#include "common/functions.h"

// Element i goes to accumulator i % SGB_ROW_LANES. The accumulators are then folded by halves.
enum { SGB_ROW_LANES = 256 };

// The first six are the public SGB_ROW_ values, and the next six their backward passes.
enum {
    SGB_SUM,
    SGB_MEAN,
    SGB_RMS,
    SGB_LAYER,
    SGB_SOFTMAX,
    SGB_LOG_SOFTMAX,
    SGB_SUM_BACK,
    SGB_MEAN_BACK,
    SGB_RMS_BACK,
    SGB_LAYER_BACK,
    SGB_SOFTMAX_BACK,
    SGB_LOG_SOFTMAX_BACK,
    SGB_WEIGHT_GRADIENT // a sum down columns, of the gradient times the normalised x
};

typedef struct {
    uint64_t out, x, grad, weight, bias, mean, rstd;
    int64_t rows, length, inner;
    int32_t operation, type, out_type, parameter_type;
    float epsilon;
    int32_t normalised_type;
} SgbRowArgs;

// What is known of a row.
typedef struct {
    float centre, scale; // x is normalised to (x - centre) scale
    float totals[2];
} SgbRowState;

typedef struct {
    float x, grad, weight;
} SgbRowElement;

SGB_INLINE int sgb_row_passes(int operation) {
    return operation == SGB_SUM_BACK || operation == SGB_MEAN_BACK                                   ? 0
           : (operation >= SGB_LAYER && operation <= SGB_LOG_SOFTMAX) || operation == SGB_LAYER_BACK ? 2
                                                                                                     : 1;
}

SGB_INLINE int sgb_row_is_norm(int operation) {
    return operation % SGB_SUM_BACK == SGB_RMS || operation % SGB_SUM_BACK == SGB_LAYER;
}

SGB_INLINE int sgb_row_finds_maximum(int operation, int pass) {
    return pass == 0 && (operation == SGB_SOFTMAX || operation == SGB_LOG_SOFTMAX);
}

SGB_INLINE float sgb_row_value(int type, uint64_t base, int64_t index, float otherwise) {
    return base ? sgb_load(type, base + (uint64_t)(index * sgb_type_size(type))) : otherwise;
}

SGB_INLINE SgbRowState sgb_row_start(int operation, const SgbRowArgs *args, int64_t row) {
    SgbRowState state = {0.0F, 1.0F, {0.0F, 0.0F}};
    if (operation == SGB_SUM_BACK || operation == SGB_MEAN_BACK) {
        state.totals[0] = sgb_row_value(args->type, args->grad, row, 0.0F);
    } else if (operation > SGB_MEAN_BACK) {
        state.centre = sgb_row_value(SGB_TYPE_F32, args->mean, row, 0.0F);
        state.scale = sgb_row_value(SGB_TYPE_F32, args->rstd, row, 1.0F);
    }
    return state;
}

SGB_INLINE float sgb_normalised(const SgbRowState *state, float x) {
    return (x - state->centre) * state->scale;
}

// Takes an element into its accumulator, which starts at +0, or at minus infinity for a maximum.
SGB_INLINE float sgb_row_take(int operation, int pass, const SgbRowState *state, SgbRowElement e,
                              float so_far) {
    const float centred = e.x - state->centre;
    if (sgb_row_finds_maximum(operation, pass))
        return sgb_fmax(so_far, e.x);
    switch (operation) {
    case SGB_RMS:
    case SGB_LAYER:
        return operation == SGB_LAYER && pass == 0 ? so_far + e.x : fmaf(centred, centred, so_far);
    case SGB_SOFTMAX:
    case SGB_LOG_SOFTMAX:
        return so_far + sgb_exp(centred);
    case SGB_RMS_BACK:
    case SGB_LAYER_BACK:
        return pass ? so_far + e.grad * e.weight
                    : fmaf(e.grad * e.weight, sgb_normalised(state, e.x), so_far);
    case SGB_SOFTMAX_BACK:
        return fmaf(e.grad, e.x, so_far);
    case SGB_LOG_SOFTMAX_BACK:
        return so_far + e.grad;
    case SGB_WEIGHT_GRADIENT:
        return fmaf(e.grad, sgb_normalised(state, e.x), so_far);
    default:
        return so_far + e.x;
    }
}

SGB_INLINE void sgb_row_end_pass(int operation, int pass, const SgbRowArgs *args, float total,
                                 SgbRowState *state) {
    const float mean = total / (float)args->length;
    if (sgb_row_finds_maximum(operation, pass))
        state->centre = total + 0.0F;
    else if (operation == SGB_LAYER && pass == 0)
        state->centre = mean;
    else if (operation == SGB_RMS || operation == SGB_LAYER)
        state->scale = 1.0F / sqrtf(mean + args->epsilon);
    else if (operation == SGB_SOFTMAX)
        state->scale = 1.0F / total;
    else
        state->totals[pass] = operation == SGB_LOG_SOFTMAX                          ? sgb_log(total)
                              : operation == SGB_MEAN || sgb_row_is_norm(operation) ? mean
                                                                                    : total;
}

// The result for one element, or the only one of a sum or a mean.
SGB_INLINE float sgb_row_result(int operation, const SgbRowArgs *args, const SgbRowState *state,
                                SgbRowElement e, float bias) {
    switch (operation) {
    case SGB_RMS:
        return sgb_normalised(state, e.x) * e.weight;
    case SGB_LAYER:
        return fmaf(sgb_normalised(state, e.x), e.weight, bias);
    case SGB_SOFTMAX:
        return sgb_exp(e.x - state->centre) * state->scale;
    case SGB_LOG_SOFTMAX:
        return e.x - state->centre - state->totals[1];
    case SGB_MEAN_BACK:
        return state->totals[0] / (float)args->length;
    case SGB_RMS_BACK:
    case SGB_LAYER_BACK:
        return (fmaf(-sgb_normalised(state, e.x), state->totals[0], e.grad * e.weight) - state->totals[1]) *
               state->scale;
    case SGB_SOFTMAX_BACK:
        return (e.grad - state->totals[0]) * e.x;
    case SGB_LOG_SOFTMAX_BACK:
        return fmaf(-sgb_exp(e.x), state->totals[0], e.grad);
    default:
        return state->totals[0];
    }
}

SGB_INLINE void sgb_row_store(const SgbRowArgs *args, int64_t index, float value) {
    sgb_store(args->out_type, args->out + (uint64_t)(index * sgb_type_size(args->out_type)), value);
}

// What a row has one of: a sum, a mean, or a forward norm's mean and reciprocal deviation.
SGB_INLINE void sgb_row_store_once(int operation, const SgbRowArgs *args, int64_t row,
                                   const SgbRowState *state) {
    if (operation <= SGB_MEAN)
        sgb_row_store(args, row, state->totals[0]);
    if (operation == SGB_LAYER && args->mean)
        sgb_store(SGB_TYPE_F32, args->mean + 4 * (uint64_t)row, state->centre);
    if ((operation == SGB_RMS || operation == SGB_LAYER) && args->rstd)
        sgb_store(SGB_TYPE_F32, args->rstd + 4 * (uint64_t)row, state->scale);
}

#endif
