// Adam's step, which rounds as the element-wise functions of PyTorch's own loop do in f32. The host and the
// device both compile this file.
#ifndef SGB_KERNELS_ADAM_STEP_H
#define SGB_KERNELS_ADAM_STEP_H

#include "elementwise/table.h"

enum { SGB_ADAM_GRAD, SGB_ADAM_PARAMETER, SGB_ADAM_MEAN, SGB_ADAM_SQUARE, SGB_ADAM_PEAK, SGB_ADAM_ARRAYS };

typedef struct {
    uint64_t arrays[SGB_ADAM_ARRAYS];
    int64_t count;
    int32_t type;
    float grad_factor, weight_decay, shrink, mean_weight, beta2, square_weight, correction, epsilon,
        step_size;
} SgbAdamArgs;

// Without AMSGrad the peak starts at 0.
SGB_INLINE void sgb_adam_step(const SgbAdamArgs *args, float grad, float *parameter, float *mean,
                              float *square, float *peak) {
    grad *= args->grad_factor;
    grad = sgb_either(args->weight_decay != 0.0F, fmaf(args->weight_decay, *parameter, grad), grad);
    *mean = sgb_function_LERP(*mean, grad, args->mean_weight, 0.0F, 0.0F, 0.0F);
    *square = sgb_function_ADDCMUL(*square * args->beta2, grad, grad, args->square_weight, 0.0F, 0.0F);
    *peak = sgb_larger(*square, *peak);
    *parameter =
        sgb_function_ADDCDIV(*parameter * args->shrink, *mean,
                             sqrtf(*peak) / args->correction + args->epsilon, -args->step_size, 0.0F, 0.0F);
}

#endif
