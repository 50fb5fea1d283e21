/* The short causal convolution of a hybrid model's layer (SGB_FAMILY_SHORT_CONV), with its activation and the
 * L2 norm of its queries and keys. Each channel has a filter of its own. */
#ifndef SGEMM_BI_SHORT_CONV_H
#define SGEMM_BI_SHORT_CONV_H

#include "plan.h"
#include "sequences.h"

#define SGB_FAMILY_SHORT_CONV 0x4000000U

#define SGB_SHORT_CONV_MAX_TAPS 4
#define SGB_SHORT_CONV_MAX_HEAD_DIM 256
#define SGB_SHORT_CONV_PIECE 32 /* tokens */

/* A sequence's state is its last inputs: taps - 1 rows of `channels`, in `dtype`. */
typedef struct SgbShortConv {
    uint64_t size;
    uint64_t out, x; /* [tokens, channels] */
    uint64_t weight; /* [channels, taps], of which the last is the token's own */
    uint64_t bias;   /* optional [channels] */
    /* For the backward pass alone, which takes no states. `shares` is f32
     * [tokens / SGB_SHORT_CONV_PIECE + batch, taps + 1, channels]. Its sum over the first dimension has the
     * gradient of each tap, and then the bias's. */
    uint64_t dout, dx, shares;
    SgbSequences sequences;
    int64_t channels, taps;
    int64_t ld;                         /* of x; by default `channels`, which the others always have */
    int64_t normalized_heads, head_dim; /* the first channels make so many heads, which get unit length */
    float epsilon;                      /* is added to a head's sum of squares */
    int32_t silu;                       /* 0 for no activation */
    int32_t dtype, parameter_dtype;
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbShortConv;

SGB_API int32_t sgb_short_conv(const SgbEngine *engine, const SgbShortConv *conv, const SgbLaunch *launch);
SGB_API int32_t sgb_short_conv_plan(const SgbEngine *engine, const SgbShortConv *conv, SgbPlan **plan);

/* Overwrites dx and the shares, and does not use `out`. */
SGB_API int32_t sgb_short_conv_backward(const SgbEngine *engine, const SgbShortConv *conv,
                                        const SgbLaunch *launch);
SGB_API int32_t sgb_short_conv_backward_plan(const SgbEngine *engine, const SgbShortConv *conv,
                                             SgbPlan **plan);

#endif
