// Running and planning a dense request.
#ifndef SGB_OPS_DENSE_H
#define SGB_OPS_DENSE_H

#include "ops/dense/check.h"

int32_t sgb_dense_run(const SgbEngine *engine, const SgbDenseRequest *request, const SgbLaunch *launch);
int32_t sgb_dense_plan(const SgbEngine *engine, const SgbDenseRequest *request, SgbPlan **plan);

#endif
