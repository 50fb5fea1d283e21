/* Exact sums of gradients, in 64-bit fixed point (SGB_FAMILY_ACCUMULATE). The order of the calls cannot show,
 * and sums from several devices may be added by any all-reduce of int64. */
#ifndef SGEMM_BI_ACCUMULATE_H
#define SGEMM_BI_ACCUMULATE_H

#include "plan.h"

#define SGB_FAMILY_ACCUMULATE 0x10000U
#define SGB_ACCUMULATE_TENSORS 12

/* `sums` and `bounds` start as zeros. An all-reduce adds both. */
typedef struct SgbAccumulate {
    uint64_t size;
    uint64_t sums; /* int64: counts[0] sums, then counts[1] and so on, in multiples of `resolution` */
    /* int64 [tensors, 2]. The first of a pair bounds a tensor's sums, in multiples of 2^32, and is 0 until it
     * has a gradient. The second is 0 between calls. */
    uint64_t bounds;
    uint64_t grads[SGB_ACCUMULATE_TENSORS]; /* [counts[i]] of dtypes[i], or 0 for none */
    int64_t counts[SGB_ACCUMULATE_TENSORS];
    int32_t dtypes[SGB_ACCUMULATE_TENSORS];
    int32_t tensors;   /* how many of those are used */
    float resolution;  /* a power of two from 2^-126 to 2^64, such as 0x1p-44F */
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbAccumulate;

/* Rounds the gradients to the resolution, and adds them to the sums. */
SGB_API int32_t sgb_accumulate(const SgbEngine *engine, const SgbAccumulate *call, const SgbLaunch *launch);
SGB_API int32_t sgb_accumulate_plan(const SgbEngine *engine, const SgbAccumulate *call, SgbPlan **plan);

/* Rounds the sums into `grads`, and clears `sums` and `bounds`. A tensor is all NaN if one of its gradients
 * was not finite, or if their largest magnitudes add up to 2^63 resolutions. */
SGB_API int32_t sgb_accumulate_finish(const SgbEngine *engine, const SgbAccumulate *call,
                                      const SgbLaunch *launch);
SGB_API int32_t sgb_accumulate_finish_plan(const SgbEngine *engine, const SgbAccumulate *call,
                                           SgbPlan **plan);

#endif
