#include "runtime/plan.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

void sgb_plan_guarantee(SgbPlan *plan, int tier, int dtype) {
    const bool tensor = tier == SGB_TIER_TENSOR;
    const SgbArchName architecture = sgb_engine_architecture(plan->engine);
    SgbPlanInfo *info = &plan->info;
    snprintf(info->architecture, sizeof info->architecture, "%s", architecture.text);
    info->tier = tier;
    info->accumulator_dtype = dtype == SGB_F64 || dtype == SGB_I32 ? dtype : SGB_F32;
    info->math_dtype = tensor ? dtype : info->accumulator_dtype;
    info->run_to_run = info->batch_invariant = 1;
    info->arithmetic = tensor ? plan->engine->arithmetic : SGB_ARITHMETIC_SCALAR;
    info->verified = !tensor || sgb_engine_is_verified(plan->engine);
}

void sgb_plan_name(SgbPlanInfo *info, const SgbEngine *engine, SgbFamilyIndex family, int slot) {
    const SgbKernelSet *set = &engine->state->kernels[family];
    for (int i = 0; i < set->count; i++)
        if (set->specs[i].slot == slot)
            memcpy(info->kernel, set->specs[i].info.name, sizeof info->kernel);
}

int32_t sgb_plan_info(const SgbPlan *plan, SgbPlanInfo *info) {
    SGB_REQUIRE(plan);
    return sgb_write_struct(info, &plan->info, sizeof *info, SGB_SIZE_THROUGH(SgbPlanInfo, verified),
                            "SgbPlanInfo");
}

int32_t sgb_plan_run(const SgbPlan *plan, const SgbLaunch *launch) {
    SGB_REQUIRE(plan);
    return plan->run(plan, launch);
}

void sgb_plan_destroy(SgbPlan *plan) {
    free(plan);
}
