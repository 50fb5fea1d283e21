// What must hold for the steps of any dense plan, whatever the problem. The fuzzer uses it too.
#ifndef SGB_TESTS_STEP_RULES_H
#define SGB_TESTS_STEP_RULES_H

#include "ops/dense/plan.h"

// The first rule that the plan of a normalised problem breaks, or NULL.
const char *broken_rule(const SgbDevice *device, const SgbGemmProblem *problem, const SgbChoice *choice,
                        SgbWorkspace workspace);

#endif
