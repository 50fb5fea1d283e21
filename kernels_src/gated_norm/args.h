// The arithmetic and the arguments of the gated RMS norm. The host and the device both compile this file.
#ifndef SGB_KERNELS_GATED_NORM_ARGS_H
#define SGB_KERNELS_GATED_NORM_ARGS_H

#include "common/lane_sums.h"
#include "common/views.h"
#include "elementwise/table.h"

enum { SGB_NORM_THREADS = 128 };

// A view's matrix is a group. A `dout` makes it the backward pass, whose `out` is dx.
typedef struct {
    SgbView x, gate, weight, out, dout, dgate;
    SgbView shares; // a row is a piece's
    int64_t rows;
    int32_t groups, width, gate_first;
    int32_t piece, lanes; // of the rows that a team takes, and of a team
    float epsilon;
} SgbGatedNormArgs;

typedef struct {
    float x, gate, weight, dout;
} SgbNormInputs;

// Of one group of a row.
typedef struct {
    float inverse; // of the root mean square
    float along;   // for the backward pass: the mean of the normalised values times their gradients
} SgbNormStatistics;

SGB_INLINE float sgb_norm_gate(SgbNormInputs in) {
    return in.gate * sgb_sigmoid(in.gate);
}

// What is normalised, and what then multiplies it.
SGB_INLINE float sgb_norm_operand(int gate_first, SgbNormInputs in) {
    return gate_first ? in.x * sgb_norm_gate(in) : in.x;
}

SGB_INLINE float sgb_norm_factor(int gate_first, SgbNormInputs in) {
    return gate_first ? in.weight : in.weight * sgb_norm_gate(in);
}

// From the sums of the operand times itself, and times its factor and dout.
SGB_INLINE SgbNormStatistics sgb_norm_statistics(const SgbGatedNormArgs *args, float squares,
                                                 float products) {
    const float inverse = 1.0F / sqrtf(squares / (float)args->width + args->epsilon);
    const SgbNormStatistics statistics = {inverse, products / (float)args->width * inverse};
    return statistics;
}

SGB_INLINE float sgb_norm_result(int gate_first, SgbNormInputs in, SgbNormStatistics s) {
    return sgb_norm_operand(gate_first, in) * s.inverse * sgb_norm_factor(gate_first, in);
}

typedef struct {
    float dx, dgate, share;
} SgbNormGradients;

// `share` is the weight's chain so far.
SGB_INLINE SgbNormGradients sgb_norm_gradients(int gate_first, SgbNormInputs in, SgbNormStatistics s,
                                               float share) {
    const float unit = sgb_norm_operand(gate_first, in) * s.inverse, gate = sgb_norm_gate(in),
                outer = in.dout * unit;
    const float inner = fmaf(-unit, s.along, in.dout * sgb_norm_factor(gate_first, in)) * s.inverse;
    const SgbNormGradients gradients = {gate_first ? inner * gate : inner,
                                        (gate_first ? inner * in.x : outer * in.weight) *
                                            sgb_silu_slope(in.gate),
                                        fmaf(outer, gate_first ? 1.0F : gate, share)};
    return gradients;
}

#endif
