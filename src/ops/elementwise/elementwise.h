// What the files of the elementwise op share.
#ifndef SGB_OPS_ELEMENTWISE_ELEMENTWISE_H
#define SGB_OPS_ELEMENTWISE_ELEMENTWISE_H

#include "elementwise/args.h"
#include "runtime/operation.h"

typedef struct {
    const char *name; // in capitals
    int operands;
} SgbFunction;

extern const SgbFunction sgb_functions[SGB_FUNCTION_COUNT];
extern const SgbKernelTable sgb_elementwise_kernels;

// Of up to `length` elements of the innermost dimension.
static inline int64_t sgb_count_runs(const SgbElementwiseArgs *args, int64_t length) {
    int64_t runs = sgb_ceil_div(args->sizes[0], length);
    for (int i = 1; i < args->rank; i++)
        runs *= args->sizes[i];
    return runs;
}

int32_t sgb_cpu_elementwise(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_elementwise(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_elementwise(SgbSink *sink, const void *problem, const void *choice);

#endif
