// The planner of the row operations.
#ifndef SGB_PLAN_ROWS_H
#define SGB_PLAN_ROWS_H

#include "ops/rows/rows.h"
#include "runtime/steps.h"

extern const SgbFamily sgb_rows_family;

// It takes an SgbRowProblem.
void sgb_plan_rows(SgbSink *sink, const void *problem);

#endif
