#include "cpu/runs.h"
#include "ops/elementwise/elementwise.h"
#include "sgemm_bi/core.h"

static void run_one(const void *problem, int64_t run) {
    const SgbElementwiseArgs *args = problem;
    const int64_t across = sgb_ceil_div(args->sizes[0], SGB_CPU_RUN);
    int64_t index[SGB_MOST_DIMENSIONS] = {run % across * SGB_CPU_RUN};
    const int count = (int)sgb_min(args->sizes[0] - index[0], SGB_CPU_RUN);
    run /= across;
    for (int i = 1; i < args->rank; run /= args->sizes[i++])
        index[i] = run % args->sizes[i];
    SGB_CPU_ALIGNED float values[SGB_MOST_TENSORS][SGB_CPU_RUN];
    const float *in[SGB_MOST_TENSORS] = {values[0], values[1], values[2], values[3]};
    uint64_t at[SGB_MOST_TENSORS] = {0};
    for (int i = 0; i <= sgb_functions[args->function].operands; i++) {
        const SgbStrided *t = &args->tensors[i];
        at[i] = t->base;
        for (int j = 0; j < args->rank; j++)
            at[i] += (uint64_t)(index[j] * t->strides[j]);
        if (!t->base)
            sgb_fill_run(t->value, count, values[i]);
        else if (i > 0)
            in[i] = sgb_view_run(t->type, at[i], t->strides[0], count, values[i]);
    }
    const float p = args->p, q = args->q, r = args->r;
#define LOOP(NAME, operands, value)                                                                          \
    case SGB_F_##NAME:                                                                                       \
        for (int i = 0; i < count; i++)                                                                      \
            values[0][i] =                                                                                   \
                sgb_function_##NAME(in[1][i], in[(operands) > 1 ? 2 : 1][i], in[operands][i], p, q, r);      \
        break;
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): the function's operands are loaded above
    switch (args->function) { SGB_FUNCTIONS(LOOP) }
    sgb_store_run(args->tensors[0].type, at[0], args->tensors[0].strides[0], count, values[0]);
}

SGB_FUSED_TASK(run_one)

int32_t sgb_cpu_elementwise(const SgbCpu *cpu, const void *problem) {
    const SgbElementwiseArgs *args = problem;
    sgb_cpu_for(cpu, sgb_count_runs(args, SGB_CPU_RUN), 16 + sgb_min(args->sizes[0], SGB_CPU_RUN),
                run_one_for(cpu), args);
    return SGB_OK;
}
