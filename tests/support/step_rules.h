// What must hold for the steps of any plan, whatever the descriptor. It needs no engine. The fuzzer uses it
// too.
#ifndef SGB_TESTS_STEP_RULES_H
#define SGB_TESTS_STEP_RULES_H

#include "runtime/plan.h"

typedef struct {
    int32_t status;
    const char *broken; // the first rule that the plan breaks, or NULL
    SgbChoice choice;
} Verdict;

// Checks a whole descriptor, chooses kernels with `workspace_bytes` on offer, and examines their steps.
Verdict examine_plan(const SgbDevice *device, const SgbOperation *operation, const void *descriptor,
                     SgbForce force, int64_t workspace_bytes);

#endif
