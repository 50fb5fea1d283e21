#include "runtime/operation.h"

#include <fenv.h>
#include <stdio.h>

#include "runtime/launch.h"

typedef struct {
    SgbPlan base;
    const SgbOperation *operation;
    SgbOutline outline;
    bool idle;
    uint32_t family; // of the kernel that names the plan, or 0
    int slot;
    max_align_t problem[SGB_MOST_PROBLEM_BYTES / sizeof(max_align_t)];
} Plan;

static int32_t list_region(SgbOutline *outline, const SgbRegion *region, bool written) {
    SGB_TRY(sgb_check_region(region));
    if (written)
        SGB_TRY(sgb_check_distinct(region));
    for (int i = 0; i < outline->count; i++)
        if (written || outline->written[i])
            SGB_TRY(written ? sgb_check_apart(region, &outline->regions[i])
                            : sgb_check_apart(&outline->regions[i], region));
    if (region->rows && region->columns) {
        outline->written[outline->count] = written;
        outline->regions[outline->count++] = *region;
    }
    return SGB_OK;
}

int32_t sgb_reads(SgbOutline *outline, SgbRegion region) {
    return list_region(outline, &region, false);
}

int32_t sgb_writes(SgbOutline *outline, SgbRegion region) {
    return list_region(outline, &region, true);
}

// A run that only counts.
typedef struct {
    SgbSink sink;
    int64_t launches;
    uint32_t family;
    int slot;
    bool named;
} Rehearsal;

static int32_t count_launch(SgbSink *sink, uint32_t family,
                            SgbStep *step) { // NOLINT(readability-non-const-parameter)
    Rehearsal *rehearsal = (Rehearsal *)sink;
    if (!rehearsal->launches++ || (!rehearsal->named && !step->support)) {
        rehearsal->family = family;
        rehearsal->slot = step->slot;
        rehearsal->named = !step->support;
    }
    return SGB_OK;
}

static int32_t skip_upload(SgbSink *sink, uint64_t to, uint64_t from, uint64_t bytes) {
    (void)sink, (void)to, (void)from, (void)bytes;
    return SGB_OK;
}

static Rehearsal rehearse(const Plan *plan, SgbWorkspace workspace) {
    const SgbEngine *engine = plan->base.engine;
    Rehearsal rehearsal = {
        {&engine->context.device, engine->force, workspace, 0, SGB_OK, count_launch, skip_upload}};
    plan->operation->plan(&rehearsal.sink, plan->problem);
    return rehearsal;
}

typedef struct {
    SgbSink sink;
    const SgbCall *call;
} Performance;

static int32_t launch_step(SgbSink *sink, uint32_t family, SgbStep *step) {
    return sgb_call_launch(((Performance *)sink)->call, (SgbFamilyIndex)__builtin_ctz(family), step, 1);
}

static int32_t upload(SgbSink *sink, uint64_t to, uint64_t from, uint64_t bytes) {
    const SgbCall *call = ((Performance *)sink)->call;
    return SGB_CU(&call->engine->context.driver, cuMemcpyHtoDAsync, to, sgb_pointer(from), bytes,
                  call->stream);
}

// With less workspace than the plan asks for, all that can be refused is, before anything is enqueued.
static int32_t check_workspace(const Plan *plan, const SgbCall *call) {
    if (call->workspace.bytes >= plan->base.info.workspace_bytes)
        return SGB_OK;
    const Rehearsal rehearsal = rehearse(plan, call->workspace);
    SGB_TRY(rehearsal.sink.status);
    if (rehearsal.sink.reserved > call->workspace.bytes)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "the workspace has %" PRIu64 " bytes, but this sgb_%s needs %" PRIu64 " (%" PRIu64
                        " for full speed)",
                        call->workspace.bytes, plan->operation->name, rehearsal.sink.reserved,
                        plan->base.info.workspace_bytes);
    return SGB_OK;
}

static int32_t enqueue(const Plan *plan, SgbCall *call) {
    const SgbEngine *engine = call->engine;
    const SgbDriver *driver = &engine->context.driver;
    const SgbOperation *operation = plan->operation;
    int capturing = 0;
    if (operation->waits)
        SGB_TRY(SGB_CU(driver, cuStreamIsCapturing, call->stream, &capturing));
    if (capturing)
        return sgb_fail(SGB_ERR_INVALID_ARG, "stream 0x%" PRIx64 " is being captured, which sgb_%s cannot be",
                        call->stream, operation->name);
    SGB_TRY(sgb_call_want_workspace(call, plan->base.info.workspace_bytes));
    SGB_TRY(check_workspace(plan, call));
    Performance performance = {
        {&engine->context.device, engine->force, call->workspace, 0, SGB_OK, launch_step, upload}, call};
    operation->plan(&performance.sink, plan->problem);
    // Even after a failure, the caller may free what an upload still reads.
    const int waiting = operation->waits ? driver->cuStreamSynchronize(call->stream) : 0;
    SGB_TRY(performance.sink.status);
    return sgb_driver_status(driver, "cuStreamSynchronize", waiting);
}

static int32_t run_on_cpu(const Plan *plan) {
    const SgbEngine *engine = plan->base.engine;
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV); // new threads inherit it
    const int32_t status =
        plan->operation->on_cpu(&(SgbCpu){engine->arithmetic, engine->cpu, engine->threads}, plan->problem);
    fesetenv(&callers);
    return status;
}

static int32_t run(const SgbPlan *base, const SgbLaunch *launch) {
    const Plan *plan = (const Plan *)base;
    SgbCall call;
    SGB_TRY(sgb_call_prepare(&call, base->engine, launch));
    const SgbRegion spare =
        sgb_matrix_region("the workspace", call.workspace.base, 1, 1, (int64_t)call.workspace.bytes, 0);
    for (int i = 0; i < plan->outline.count; i++)
        SGB_TRY(sgb_check_apart(&spare, &plan->outline.regions[i]));
    if (plan->idle)
        return SGB_OK;
    if (base->engine->cpu)
        return run_on_cpu(plan);
    SGB_TRY(sgb_call_begin(&call));
    return sgb_call_end(&call, enqueue(plan, &call));
}

static int32_t prepare(Plan *plan, const SgbOperation *operation, const SgbEngine *engine,
                       const void *descriptor) {
    SGB_TRY(sgb_engine_require(engine, operation->family));
    *plan = (Plan){{.engine = engine, .family = operation->family, .run = run}, operation, .idle = true};
    SGB_TRY(operation->check(descriptor, plan->problem, &plan->outline));
    for (int i = 0; i < plan->outline.count; i++)
        plan->idle = plan->idle && !plan->outline.written[i];
    if (plan->idle || engine->cpu)
        return SGB_OK;
    // No workspace can be worse aligned than this one.
    const Rehearsal rehearsal = rehearse(plan, (SgbWorkspace){1, INT64_MAX});
    plan->base.info.workspace_bytes = rehearsal.sink.reserved;
    plan->base.info.launches = (int32_t)sgb_min(rehearsal.launches, INT32_MAX);
    plan->family = rehearsal.family;
    plan->slot = rehearsal.slot;
    return rehearsal.sink.status;
}

int32_t sgb_operation_run(const SgbOperation *operation, const SgbEngine *engine, const void *descriptor,
                          const SgbLaunch *launch) {
    Plan plan;
    SGB_TRY(prepare(&plan, operation, engine, descriptor));
    return run(&plan.base, launch);
}

static void name_kernel(Plan *plan) {
    const SgbEngine *engine = plan->base.engine;
    SgbPlanInfo *info = &plan->base.info;
    if (engine->cpu && !plan->idle)
        snprintf(info->kernel, sizeof info->kernel, "%s_cpu", plan->operation->name);
    else
        snprintf(info->kernel, sizeof info->kernel, "none");
    if (plan->family)
        sgb_plan_name(info, engine, (SgbFamilyIndex)__builtin_ctz(plan->family), plan->slot);
}

int32_t sgb_operation_plan(const SgbOperation *operation, const SgbEngine *engine, const void *descriptor,
                           SgbPlan **plan) {
    Plan prepared;
    SGB_REQUIRE(plan);
    *plan = NULL;
    SGB_TRY(prepare(&prepared, operation, engine, descriptor));
    Plan *kept = sgb_allocate(1, sizeof *kept);
    if (!kept)
        return SGB_ERR_NO_MEMORY;
    *kept = prepared;
    name_kernel(kept);
    sgb_plan_guarantee(&kept->base, kept->outline.tier, kept->outline.dtype);
    *plan = &kept->base;
    return SGB_OK;
}
