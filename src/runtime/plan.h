// A call that has been checked and given its kernels. One that is run at once has its plan on the stack.
#ifndef SGB_RUNTIME_PLAN_H
#define SGB_RUNTIME_PLAN_H

#include "runtime/engine.h"
#include "runtime/operation.h"

typedef struct {
    int64_t workspace_bytes; // from an aligned address
    max_align_t own[SGB_MOST_CHOICE_BYTES / sizeof(max_align_t)];
} SgbChoice;

struct SgbPlan {
    const SgbEngine *engine;
    const SgbOperation *operation;
    const SgbCpuPath *cpu; // NULL on a GPU
    SgbForce force;
    SgbChoice choice; // for any workspace
    SgbOutline outline;
    max_align_t descriptor[SGB_MOST_DESCRIPTOR_BYTES / sizeof(max_align_t)];
    max_align_t problem[SGB_MOST_PROBLEM_BYTES / sizeof(max_align_t)];
    SgbPlanInfo info; // only of a plan that is kept
};

int32_t sgb_plan_prepare(SgbPlan *plan, const SgbOperation *operation, const SgbEngine *engine,
                         const void *descriptor);

// Prepares a descriptor that differs from `kept`'s only in its addresses.
int32_t sgb_plan_prepare_like(SgbPlan *plan, const SgbPlan *kept, const void *descriptor);

int32_t sgb_plan_choose(const SgbPlan *plan, int64_t workspace_bytes, SgbChoice *choice);

// What a choice needs of a workspace at the worst alignment.
static inline uint64_t sgb_wanted_bytes(const SgbChoice *choice) {
    return choice->workspace_bytes ? (uint64_t)choice->workspace_bytes + SGB_WORKSPACE_ALIGNMENT - 1 : 0;
}

// What a choice would launch.
enum { SGB_MOST_PLAN_KERNELS = 16 };
typedef struct {
    int64_t launches;
    int count, main; // of the distinct kernels, and the one that names the plan
    SgbKernelId kernels[SGB_MOST_PLAN_KERNELS];
} SgbRehearsal;

int32_t sgb_plan_rehearse(const SgbPlan *plan, const SgbChoice *choice, SgbRehearsal *rehearsal);

#endif
