// What the files of the convolution share.
#ifndef SGB_OPS_CONVOLUTION_H
#define SGB_OPS_CONVOLUTION_H

#include "convolution/implicit.h"
#include "runtime/operation.h"
#include "sgemm_bi/convolution.h"

extern const SgbKernelTable sgb_convolution_kernels;

int32_t sgb_cpu_convolution(const SgbCpu *cpu, const void *problem);
int32_t sgb_cpu_convolution_gemms(const SgbCpu *cpu, const SgbConvolutionArgs *args);
int32_t sgb_choose_convolution(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_convolution(SgbSink *sink, const void *problem, const void *choice);

// One of the SGB_TO_ arrays, where the caller has it, but perhaps in another layout.
SgbArray sgb_convolution_array(const SgbConvolutionArgs *args, int array, bool channels_last);

// Whether some of an axis's taps fall outside the array that the GEMM's windows are in.
static inline bool sgb_meets_edge(const SgbConvolutionArgs *args, const SgbAxis *axis) {
    const int64_t taps = axis->taps.value,
                  last = (axis->map.value - 1LL) * axis->stride.value - axis->padding;
    return args->result == SGB_TO_IMAGES
               ? taps > 1 || last + axis->stride.value < axis->image.value
               : axis->padding || last + (taps - 1) * axis->dilation >= axis->image.value;
}

static inline int64_t sgb_weight_cells(const SgbConvolutionArgs *args) {
    return (int64_t)args->groups.value * args->filters.value * args->channels.value * args->tap_cells;
}

#endif
