// The planner of grouped GEMMs.
#ifndef SGB_PLAN_GROUPED_H
#define SGB_PLAN_GROUPED_H

#include "ops/grouped/grouped.h"
#include "runtime/steps.h"

extern const SgbFamily sgb_grouped_family;

// It takes an SgbGroupedProblem.
void sgb_plan_grouped_gemm(SgbSink *sink, const void *problem);

#endif
