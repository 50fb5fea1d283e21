/* Plans: what an operation will run, the workspace it wants, and what it guarantees. */
#ifndef SGEMM_BI_PLAN_H
#define SGEMM_BI_PLAN_H

#include "engine.h"

/* Made by an operation's _plan call. It never changes, so threads may share it. It can run for as
 * long as its engine lives. */
typedef struct SgbPlan SgbPlan;

typedef struct SgbPlanInfo {
    uint64_t size;
    char kernel[96];          /* the kernel that does the arithmetic; "none" if nothing is written */
    char architecture[16];    /* as in SgbEngineInfo */
    uint64_t workspace_bytes; /* for full speed */
    int32_t launches;         /* kernels per run, given that workspace */
    /* The guarantee. */
    int32_t tier;              /* SGB_TIER_: how terms are added */
    int32_t math_dtype;        /* the type that is multiplied, exactly */
    int32_t accumulator_dtype; /* the type of the running sum */
    int32_t run_to_run;        /* 1: every run gives the same bits */
    int32_t batch_invariant;   /* 1: an element does not depend on the other rows and columns */
    int32_t arithmetic;        /* SGB_ARITHMETIC_: which hardware gives the same bits */
    int32_t verified;          /* 0: no recorded results confirm `arithmetic` here; run `sgb verify` */
    int32_t contract;          /* SGB_CONTRACT */
    int32_t reserved;
} SgbPlanInfo;

/* Set info->size first. */
SGB_API int32_t sgb_plan_info(const SgbPlan *plan, SgbPlanInfo *info);

/* Runs the operation on the addresses that it was planned with. */
SGB_API int32_t sgb_plan_run(const SgbPlan *plan, const SgbLaunch *launch);

/* Runs it on the addresses in `descriptor`, which is otherwise the struct that it was planned with. Its
 * `force` is ignored. The plan's kernels are kept unless the addresses are aligned otherwise. */
SGB_API int32_t sgb_plan_run_on(const SgbPlan *plan, const void *descriptor, const SgbLaunch *launch);

/* With SGB_ENGINE_ON_DEMAND, compiles now and in parallel the kernels that these plans would compile one run
 * at a time. They must be of one engine. */
SGB_API int32_t sgb_plans_load(const SgbPlan *const *plans, int32_t count);

/* Accepts NULL. */
SGB_API void sgb_plan_destroy(SgbPlan *plan);

#endif
