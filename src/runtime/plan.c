#include "runtime/plan.h"

#include <stdio.h>
#include <stdlib.h>

#include "runtime/loading.h"

static int32_t read_descriptor(SgbPlan *plan, const void *descriptor) {
    const SgbDescriptor *type = plan->operation->descriptor;
    return sgb_read_struct(plan->descriptor, type->size, descriptor, type->first_size, type->name);
}

static int32_t check(SgbPlan *plan) {
    memset(plan->problem, 0, plan->operation->problem_bytes);
    sgb_start_outline(&plan->outline);
    plan->choice.workspace_bytes = 0;
    return plan->operation->check(plan->descriptor, plan->problem, &plan->outline);
}

// A CPU engine also takes the names of the op's kernels, which mean nothing to it.
static int32_t read_force(SgbPlan *plan) {
    const SgbEngine *engine = plan->engine;
    const int op = sgb_op_index(plan->operation->family);
    const size_t at = plan->operation->descriptor->force_at;
    const char *name = at ? sgb_pointer(sgb_word_at(plan->descriptor, at)) : NULL;
    SgbForce force = engine->forces[op];
    plan->cpu = engine->cpu;
    if (name && !engine->cpu)
        SGB_TRY(sgb_read_call_force(sgb_ops[op], &engine->context.device, name, &force));
    else if (name && !sgb_match_force(sgb_ops[op]->kernels, name).variants)
        SGB_TRY(sgb_find_cpu_path(name, &plan->cpu));
    plan->force = sgb_force_on_tier(&force, plan->outline.guarantee.tier);
    return SGB_OK;
}

int32_t sgb_plan_choose(const SgbPlan *plan, int64_t workspace_bytes, SgbChoice *choice) {
    const SgbEngine *engine = plan->engine;
    SgbPlanner planner = {&engine->context.device, plan->force, engine->forces, workspace_bytes};
    int32_t status = SGB_OK;
    if (plan->operation->choose && plan->outline.has_work && !plan->cpu)
        status = plan->operation->choose(&planner, plan->problem, choice->own);
    if (status == SGB_ERR_UNCOVERED && plan->force.optional) {
        planner = (SgbPlanner){planner.device, {0}, engine->forces, workspace_bytes};
        status = plan->operation->choose(&planner, plan->problem, choice->own);
    }
    choice->workspace_bytes = planner.reserved;
    return status;
}

int32_t sgb_plan_prepare(SgbPlan *plan, const SgbOperation *operation, const SgbEngine *engine,
                         const void *descriptor) {
    SGB_TRY(sgb_engine_require(engine, operation->family));
    plan->engine = engine;
    plan->operation = operation;
    SGB_TRY(read_descriptor(plan, descriptor));
    SGB_TRY(check(plan));
    SGB_TRY(read_force(plan));
    return sgb_plan_choose(plan, INT64_MAX, &plan->choice);
}

int32_t sgb_plan_prepare_like(SgbPlan *plan, const SgbPlan *kept, const void *descriptor) {
    const SgbDescriptor *type = kept->operation->descriptor;
    bool alike = true;
    plan->engine = kept->engine;
    plan->operation = kept->operation;
    plan->cpu = kept->cpu;
    plan->force = kept->force;
    SGB_TRY(read_descriptor(plan, descriptor));
    for (size_t at = sizeof(uint64_t); at < type->size; at += sizeof(uint64_t)) {
        const uint64_t before = sgb_word_at(kept->descriptor, at), now = sgb_word_at(plan->descriptor, at);
        if (sgb_word_at(type->addresses, at))
            alike = alike && before % 16 == now % 16 && !before == !now;
        else if (before != now && at != type->force_at)
            return sgb_fail(SGB_ERR_INVALID_ARG,
                            "bytes %zu to %zu of the %s are 0x%" PRIx64
                            ", but the plan was made with 0x%" PRIx64 ": only addresses may differ",
                            at, at + sizeof now - 1, type->name, now, before);
    }
    SGB_TRY(check(plan));
    if (!alike || plan->outline.count != kept->outline.count ||
        plan->outline.has_work != kept->outline.has_work)
        return sgb_plan_choose(plan, INT64_MAX, &plan->choice);
    plan->choice = kept->choice;
    return SGB_OK;
}

typedef struct {
    SgbSink sink;
    SgbRehearsal *seen;
    bool named;
} Observer;

static int32_t observe(SgbSink *sink, uint32_t family,
                       SgbStep *step) { // NOLINT(readability-non-const-parameter)
    Observer *observer = (Observer *)sink;
    SgbRehearsal *seen = observer->seen;
    const SgbKernelId id = {family, step->slot};
    const int i = sgb_find_kernel(seen->kernels, seen->count, id);
    if (i == SGB_MOST_PLAN_KERNELS)
        return sgb_fail(SGB_ERR_PANIC, "a plan has more than %d distinct kernels", SGB_MOST_PLAN_KERNELS);
    seen->kernels[i] = id;
    seen->count += i == seen->count;
    seen->launches++;
    if (!observer->named && !step->support) {
        observer->named = true;
        seen->main = i;
    }
    return SGB_OK;
}

int32_t sgb_plan_rehearse(const SgbPlan *plan, const SgbChoice *choice, SgbRehearsal *rehearsal) {
    Observer observer = {{&plan->engine->context.device, SGB_WORKSPACE_ALIGNMENT, observe}, rehearsal};
    *rehearsal = (SgbRehearsal){0};
    if (plan->outline.has_work && !plan->cpu)
        plan->operation->emit(&observer.sink, plan->problem, choice->own);
    return observer.sink.status;
}

int32_t sgb_plans_load(const SgbPlan *const *plans, int32_t count) {
    SGB_TRY(sgb_check_not_negative("count", count));
    if (count == 0)
        return SGB_OK;
    SGB_REQUIRE(plans);
    for (int32_t i = 0; i < count; i++)
        if (!plans[i] || plans[i]->engine != plans[0]->engine)
            return sgb_fail(SGB_ERR_INVALID_ARG, "plan %" PRId32 " is NULL, or not of the first one's engine",
                            i);
    SgbKernelId *kernels = sgb_allocate((size_t)count * SGB_MOST_PLAN_KERNELS, sizeof *kernels);
    int32_t status = kernels ? SGB_OK : SGB_ERR_NO_MEMORY;
    int listed = 0;
    for (int32_t i = 0; i < count && status == SGB_OK; i++) {
        SgbRehearsal rehearsal;
        status = sgb_plan_rehearse(plans[i], &plans[i]->choice, &rehearsal);
        memcpy(kernels + listed, rehearsal.kernels, (size_t)rehearsal.count * sizeof *kernels);
        listed += rehearsal.count;
    }
    if (status == SGB_OK)
        status = sgb_load_kernels(plans[0]->engine, kernels, listed);
    free(kernels);
    return status;
}

static int32_t describe(SgbPlan *plan) {
    const SgbEngine *engine = plan->engine;
    const SgbOperation *operation = plan->operation;
    const SgbGuarantee *promise = &plan->outline.guarantee;
    const SgbArchName architecture = sgb_engine_architecture(engine);
    const bool tensor = promise->tier == SGB_TIER_TENSOR;
    SgbPlanInfo *info = &plan->info;
    SgbRehearsal rehearsal;
    SGB_TRY(sgb_plan_rehearse(plan, &plan->choice, &rehearsal));
    *info = (SgbPlanInfo){.kernel = "none",
                          .workspace_bytes = sgb_wanted_bytes(&plan->choice),
                          .launches = (int32_t)sgb_min(rehearsal.launches, INT32_MAX),
                          .tier = promise->tier,
                          .math_dtype = promise->math_dtype,
                          .accumulator_dtype = promise->accumulator_dtype,
                          .run_to_run = promise->run_to_run,
                          .batch_invariant = promise->batch_invariant,
                          .arithmetic = !tensor                           ? SGB_ARITHMETIC_SCALAR
                                        : promise->math_dtype == SGB_E4M3 ? engine->fp8_arithmetic
                                                                          : engine->arithmetic,
                          .verified = !tensor || sgb_engine_is_verified(engine),
                          .contract = SGB_CONTRACT};
    memcpy(info->architecture, architecture.text, sizeof architecture.text);
    if (rehearsal.count) {
        const SgbKernelInfo kernel = sgb_describe_kernel(engine, rehearsal.kernels[rehearsal.main]);
        memcpy(info->kernel, kernel.name, sizeof info->kernel);
    } else if (plan->outline.has_work && plan->cpu && operation->cpu_kernel) {
        snprintf(info->kernel, sizeof info->kernel, "%s_%s", operation->cpu_kernel, plan->cpu->name);
    } else if (plan->outline.has_work && plan->cpu) {
        snprintf(info->kernel, sizeof info->kernel, "%s_cpu", operation->name);
    }
    return SGB_OK;
}

int32_t sgb_operation_plan(const SgbOperation *operation, const SgbEngine *engine, const void *descriptor,
                           SgbPlan **plan) {
    SgbPlan prepared;
    SGB_REQUIRE(plan);
    *plan = NULL;
    SGB_TRY(sgb_plan_prepare(&prepared, operation, engine, descriptor));
    SGB_TRY(describe(&prepared));
    *plan = sgb_allocate(1, sizeof prepared);
    if (!*plan)
        return SGB_ERR_NO_MEMORY;
    memcpy(*plan, &prepared, sizeof prepared);
    return SGB_OK;
}

int32_t sgb_plan_info(const SgbPlan *plan, SgbPlanInfo *info) {
    SGB_REQUIRE(plan);
    return sgb_write_struct(info, &plan->info, sizeof *info, SGB_SIZE_THROUGH(SgbPlanInfo, verified),
                            "SgbPlanInfo");
}

void sgb_plan_destroy(SgbPlan *plan) {
    free(plan);
}
