/* A step of Adam or AdamW (SGB_FAMILY_ADAM), in f32. The bits are the same on every GPU and
 * on the CPU. */
#ifndef SGEMM_BI_ADAM_H
#define SGEMM_BI_ADAM_H

#include "plan.h"

#define SGB_FAMILY_ADAM 0x800U

/* The arrays have `count` elements of `dtype`, and all but `grad` are read and written. The numbers are for
 * step t. None has a default, and each is best worked out in double. */
typedef struct SgbAdam {
    uint64_t size;
    uint64_t parameter, grad;
    uint64_t mean, square; /* the moving averages */
    uint64_t peak;         /* optional: AMSGrad's largest `square` */
    int64_t count;
    int32_t dtype;
    float grad_factor;          /* 1, or -1 to maximise */
    float weight_decay;         /* Adam's, or else 0 */
    float shrink;               /* AdamW's 1 - lr weight_decay, or else 1 */
    float mean_weight;          /* 1 - beta1 */
    float beta2, square_weight; /* the second is 1 - beta2 */
    float correction;           /* sqrt(1 - beta2^t) */
    float epsilon;
    float step_size;   /* lr / (1 - beta1^t) */
    const char *force; /* a CPU's instruction set, as in SgbEngineOptions, for this call alone */
} SgbAdam;

SGB_API int32_t sgb_adam(const SgbEngine *engine, const SgbAdam *call, const SgbLaunch *launch);
SGB_API int32_t sgb_adam_plan(const SgbEngine *engine, const SgbAdam *call, SgbPlan **plan);

#endif
