// What the files of the direct convolution share.
#ifndef SGB_OPS_CONVOLUTION_H
#define SGB_OPS_CONVOLUTION_H

#include "convolution/args.h"
#include "runtime/operation.h"

int32_t sgb_cpu_convolution(const SgbCpu *cpu, const void *problem);

static inline int64_t sgb_weight_cells(const SgbConvolutionArgs *args) {
    return (int64_t)args->groups.value * args->filters.value * args->channels.value * args->tap_cells;
}

#endif
