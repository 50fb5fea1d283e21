// The arithmetic and the arguments of the row operations. The host and the device both compile this file.
//
// An operation makes up to three passes that each reduce a row to one number, and then finishes its elements.
//
// A sum pads its terms with +0 to a power of two, and folds them by halves. So the terms whose positions are
// equal modulo any power of two are a subtree, which one thread or block can take alone.
#ifndef SGB_KERNELS_ROWS_FORMULAS_H
#define SGB_KERNELS_ROWS_FORMULAS_H

#include "common/functions.h"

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

// The gradient of a sum or a mean gives all of a row one value, and sums nothing.
SGB_INLINE int sgb_row_spreads(int operation) {
    return operation == SGB_SUM_BACK || operation == SGB_MEAN_BACK;
}

// The layer norm takes its mean twice, the second time about the first. So a constant row is centred exactly.
SGB_INLINE int sgb_row_passes(int operation) {
    if (operation == SGB_LAYER)
        return 3;
    if (operation == SGB_SOFTMAX || operation == SGB_LOG_SOFTMAX || operation == SGB_LAYER_BACK)
        return 2;
    return !sgb_row_spreads(operation);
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
    if (sgb_row_spreads(operation)) {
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

SGB_INLINE float sgb_row_padding(int maximum) {
    return maximum ? -SGB_INFINITY : 0.0F;
}

SGB_INLINE float sgb_row_join(int maximum, float a, float b) {
    return maximum ? sgb_fmax(a, b) : a + b;
}

// An element's term in a pass. A product is rounded before it is added, and a maximum passes over NaN.
SGB_INLINE float sgb_row_term(int operation, int pass, int squared, const SgbRowState *state,
                              SgbRowElement e) {
    const float centred = e.x - state->centre;
    if (sgb_row_finds_maximum(operation, pass))
        return sgb_fmax(-SGB_INFINITY, e.x);
    switch (operation) {
    case SGB_RMS:
    case SGB_LAYER:
        return operation == SGB_LAYER && pass < 2 ? centred : centred * centred;
    case SGB_SOFTMAX:
    case SGB_LOG_SOFTMAX:
        return sgb_exp(centred);
    case SGB_RMS_BACK:
    case SGB_LAYER_BACK:
        return pass ? e.grad * e.weight : e.grad * e.weight * sgb_normalised(state, e.x);
    case SGB_SOFTMAX_BACK:
        return e.grad * e.x;
    case SGB_LOG_SOFTMAX_BACK:
        return e.grad;
    case SGB_WEIGHT_GRADIENT:
        return e.grad * sgb_normalised(state, e.x);
    default:
        return e.x * (squared ? e.x : 1.0F);
    }
}

SGB_INLINE void sgb_row_end_pass(int operation, int pass, const SgbRowArgs *args, float folded,
                                 SgbRowState *state) {
    const float total = folded + 0.0F, mean = total / (float)args->length;
    if (sgb_row_finds_maximum(operation, pass))
        state->centre = total;
    else if (operation == SGB_LAYER && pass < 2)
        state->centre += mean;
    else if (operation == SGB_RMS || operation == SGB_LAYER)
        state->scale = 1.0F / sqrtf(mean + args->epsilon);
    else if (operation == SGB_SOFTMAX)
        state->scale = 1.0F / total;
    else if (pass) // constant indices keep the state in registers
        state->totals[1] = operation == SGB_LOG_SOFTMAX ? sgb_log(total) : mean;
    else
        state->totals[0] = operation == SGB_MEAN || sgb_row_is_norm(operation) ? mean : total;
}

// The result for one element, or the only one of a sum or a mean. `type` is the arguments' normalised_type,
// for a caller to make a constant of.
SGB_INLINE float sgb_row_result(int operation, int type, const SgbRowArgs *args, const SgbRowState *state,
                                SgbRowElement e, float bias) {
    switch (operation) {
    case SGB_RMS:
        return sgb_rounded_to(type, sgb_normalised(state, e.x)) * e.weight;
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
