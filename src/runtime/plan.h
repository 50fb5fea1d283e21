// What every operation's plan starts with.
#ifndef SGB_OPS_PLAN_H
#define SGB_OPS_PLAN_H

#include "runtime/engine.h"
#include "sgemm_bi/plan.h"

// A family's plan is one allocation, with this as its first member.
struct SgbPlan {
    const SgbEngine *engine;
    SgbFamilyIndex family;
    SgbPlanInfo info;
    int32_t (*run)(const SgbPlan *plan, const SgbLaunch *launch);
};

// Fills in the architecture and the guarantee of an operation on values of `dtype`.
void sgb_plan_guarantee(SgbPlan *plan, int tier, int dtype);

// Names it after a loaded kernel.
void sgb_plan_name(SgbPlanInfo *info, const SgbEngine *engine, SgbFamilyIndex family, int slot);

#endif
