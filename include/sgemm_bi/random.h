/* Random numbers (SGB_FAMILY_RANDOM). An element depends on the seed and its index alone, and
 * is the same on every GPU and on the CPU. */
#ifndef SGEMM_BI_RANDOM_H
#define SGEMM_BI_RANDOM_H

#include "plan.h"

#define SGB_FAMILY_RANDOM 0x100U

#define SGB_RANDOM_UNIFORM 0     /* from p to below q */
#define SGB_RANDOM_NORMAL 1      /* with the mean p and the standard deviation q */
#define SGB_RANDOM_BERNOULLI 2   /* SGB_BOOL, true with the probability p */
#define SGB_RANDOM_INTEGERS 3    /* SGB_I64, from `least` to `most`, both included */
#define SGB_RANDOM_EXPONENTIAL 4 /* with the rate p */

typedef struct SgbRandom {
    uint64_t size;
    uint64_t out; /* [count] */
    uint64_t seed;
    int64_t count;
    int64_t least, most;
    int32_t distribution, dtype;
    float p, q;
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */

    uint64_t positions;    /* int64 [count]: each element's index in a larger tensor; by default its own */
    uint64_t seed_address; /* of a uint64_t that takes the place of `seed`, as a CUDA graph needs */
} SgbRandom;

SGB_API int32_t sgb_random(const SgbEngine *engine, const SgbRandom *call, const SgbLaunch *launch);
SGB_API int32_t sgb_random_plan(const SgbEngine *engine, const SgbRandom *call, SgbPlan **plan);

/* Draws the mask as SGB_RANDOM_BERNOULLI does with the probability `keep`. out is x * mask * scale. */
typedef struct SgbDropout {
    uint64_t size;
    uint64_t out, x; /* [count] */
    uint64_t mask;   /* SGB_BOOL [count], which is written */
    uint64_t seed;
    uint64_t seed_address; /* optional, as in SgbRandom */
    int64_t count;
    float keep, scale;
    int32_t dtype;
    int32_t reserved; /* must be 0 */
} SgbDropout;

SGB_API int32_t sgb_dropout(const SgbEngine *engine, const SgbDropout *call, const SgbLaunch *launch);
SGB_API int32_t sgb_dropout_plan(const SgbEngine *engine, const SgbDropout *call, SgbPlan **plan);

#endif
