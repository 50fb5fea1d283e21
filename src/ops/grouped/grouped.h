// A grouped GEMM that has passed validation: what both the planner and the CPU engine take.
#ifndef SGB_BASE_GROUPED_H
#define SGB_BASE_GROUPED_H

#include "grouped/args.h"
#include "ops/dense/problem.h"

typedef struct {
    SgbGemmProblem dense; // over all groups, with their number as its batch
    SgbGroups groups;
} SgbGroupedProblem;

#endif
