// The arithmetic and the arguments of a gated activation. The host and the device both compile this file.
#ifndef SGB_KERNELS_GATED_ARGS_H
#define SGB_KERNELS_GATED_ARGS_H

#include "common/views.h"
#include "elementwise/table.h"

// The public SGB_ACTIVATION_ values.
enum { SGB_SILU, SGB_GELU, SGB_GELU_TANH, SGB_GELU_NEW, SGB_ACTIVATIONS };

enum { SGB_GATED_RUNS = 2 }; // of eight elements, for each thread

// A `grad` makes it the backward pass, whose `out` is the gate's gradient.
typedef struct {
    uint64_t out, gate, up, grad, dup;
    int64_t rows, length, pitch, out_pitch; // in elements
    int32_t activation, type;
    SgbDivisor across;  // on a GPU: a row's runs of eight
    uint64_t activated; // optional: the forward pass's result, for the backward pass to write too
} SgbGatedArgs;

SGB_INLINE float sgb_gelu_new(int type, float x) {
    const float cubic = sgb_rounded_to(type, sgb_rounded_to(type, x * x * x) * 0.044715F);
    const float angle = sgb_rounded_to(type, sgb_rounded_to(type, x + cubic) * 0x1.988454p-1F);
    return sgb_rounded_to(type, 0.5F * x) *
           sgb_rounded_to(type, sgb_rounded_to(type, sgb_full_tanh(angle)) + 1.0F);
}

// Times `up` it is the result, and times the result's gradient it is that of `up`.
SGB_INLINE float sgb_activated(int activation, int type, float x) {
    return sgb_rounded_to(type, activation == SGB_SILU        ? x * sgb_sigmoid(x)
                                : activation == SGB_GELU      ? x * sgb_normal_cdf(x)
                                : activation == SGB_GELU_TANH ? x * sgb_gelu_gate(x)
                                                              : sgb_gelu_new(type, x));
}

SGB_INLINE float sgb_gate_gradient(int activation, int type, float x, float up, float grad) {
    return sgb_rounded_to(type, grad * up) * (activation == SGB_SILU   ? sgb_silu_slope(x)
                                              : activation == SGB_GELU ? sgb_gelu_slope(x)
                                                                       : sgb_gelu_tanh_slope(x));
}

#endif
