// What the files of the grouped op share. A problem has passed validation, and both the planner and the CPU
// take it.
#ifndef SGB_OPS_GROUPED_GROUPED_H
#define SGB_OPS_GROUPED_GROUPED_H

#include "grouped/args.h"
#include "ops/dense/problem.h"
#include "runtime/operation.h"

typedef struct {
    SgbGemmProblem dense; // over all groups, with their number as its batch
    SgbGroups groups;
} SgbGroupedProblem;

extern const SgbKernelTable sgb_grouped_kernels;

int32_t sgb_cpu_grouped_gemm(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_grouped_gemm(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_grouped_gemm(SgbSink *sink, const void *problem, const void *choice);

#endif
