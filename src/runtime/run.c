// Runs a plan on the CPU, or finds it workspace and kernels and enqueues it.
#include <fenv.h>

#include "base/interrupt.h"
#include "runtime/launch.h"
#include "runtime/loading.h"
#include "runtime/plan.h"

typedef struct {
    SgbSink sink;
    const SgbCall *call;
} Launcher;

static int32_t launch_step(SgbSink *sink, uint32_t family, SgbStep *step) {
    const SgbCall *call = ((Launcher *)sink)->call;
    const SgbLoadedKernel *kernel = sgb_loaded_kernel(call->engine, (SgbKernelId){family, step->slot});
    return sgb_launch_step(&call->engine->context, kernel->function, call->stream, step);
}

static int32_t upload(SgbSink *sink, uint64_t to, uint64_t from, uint64_t bytes) {
    const SgbCall *call = ((Launcher *)sink)->call;
    return SGB_CU(&call->engine->context.driver, cuMemcpyHtoDAsync, to, sgb_pointer(from), bytes,
                  call->stream);
}

static uint64_t skipped_bytes(const SgbCall *call) {
    return -call->workspace.base % SGB_WORKSPACE_ALIGNMENT;
}

static int64_t usable_bytes(const SgbCall *call) {
    return sgb_max((int64_t)call->workspace.bytes - (int64_t)skipped_bytes(call), 0);
}

static int32_t choose_within(const SgbPlan *plan, const SgbCall *call, SgbChoice *choice) {
    SGB_TRY(sgb_plan_choose(plan, usable_bytes(call), choice));
    if (choice->workspace_bytes > usable_bytes(call))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "the workspace has %" PRIu64 " bytes, but this sgb_%s needs %" PRIu64 " (%" PRIu64
                        " for full speed)",
                        call->workspace.bytes, plan->operation->name,
                        skipped_bytes(call) + (uint64_t)choice->workspace_bytes,
                        sgb_wanted_bytes(&plan->choice));
    return SGB_OK;
}

static int32_t refuse_capture(const SgbPlan *plan, const SgbCall *call) {
    int capturing = 0;
    SGB_TRY(SGB_CU(&call->engine->context.driver, cuStreamIsCapturing, call->stream, &capturing));
    if (capturing)
        return sgb_fail(SGB_ERR_INVALID_ARG, "stream 0x%" PRIx64 " is being captured, which sgb_%s cannot be",
                        call->stream, plan->operation->name);
    return SGB_OK;
}

static int32_t load_on_demand(const SgbPlan *plan, const SgbChoice *choice) {
    SgbRehearsal rehearsal;
    SGB_TRY(sgb_plan_rehearse(plan, choice, &rehearsal));
    return sgb_load_kernels(plan->engine, rehearsal.kernels, rehearsal.count);
}

// All that can be refused is, before anything is enqueued.
static int32_t enqueue(const SgbPlan *plan, SgbCall *call) {
    const SgbEngine *engine = call->engine;
    const SgbDriver *driver = &engine->context.driver;
    const SgbOperation *operation = plan->operation;
    const SgbChoice *choice = &plan->choice;
    SgbChoice cramped;
    if (operation->waits)
        SGB_TRY(refuse_capture(plan, call));
    if (choice->workspace_bytes > usable_bytes(call))
        SGB_TRY(sgb_call_borrow_scratch(call));
    if (choice->workspace_bytes > usable_bytes(call)) {
        SGB_TRY(choose_within(plan, call, &cramped));
        choice = &cramped;
    }
    if (!(engine->state->families & operation->family))
        SGB_TRY(load_on_demand(plan, choice));
    Launcher launcher = {
        {&engine->context.device, call->workspace.base + skipped_bytes(call), launch_step, upload}, call};
    operation->emit(&launcher.sink, plan->problem, choice->own);
    if (!operation->waits)
        return launcher.sink.status;
    // Even after a failure, the caller may free what an upload still reads.
    const int waiting = driver->cuStreamSynchronize(call->stream);
    SGB_TRY(launcher.sink.status);
    return sgb_driver_status(driver, "cuStreamSynchronize", waiting);
}

static int32_t run_on_cpu(const SgbPlan *plan) {
    const SgbEngine *engine = plan->engine;
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV); // new threads inherit it
    const int32_t status = plan->operation->on_cpu(
        &(SgbCpu){engine->arithmetic, plan->cpu, engine->threads, engine->fp8_arithmetic}, plan->problem);
    fesetenv(&callers);
    return status == SGB_OK ? sgb_interrupt_status() : status;
}

int32_t sgb_plan_run(const SgbPlan *plan, const SgbLaunch *launch) {
    SgbCall call;
    SGB_REQUIRE(plan);
    SGB_TRY(sgb_call_prepare(&call, plan->engine, launch));
    const SgbRegion spare =
        sgb_matrix_region("the workspace", call.workspace.base, 1, 1, (int64_t)call.workspace.bytes, 0);
    for (int i = 0; call.workspace.bytes && i < plan->outline.count; i++)
        SGB_TRY(sgb_check_apart(&spare, &plan->outline.regions[i]));
    if (!plan->outline.has_work)
        return SGB_OK;
    if (plan->cpu)
        return run_on_cpu(plan);
    SGB_TRY(sgb_call_begin(&call, plan->operation->waits));
    return sgb_call_end(&call, enqueue(plan, &call));
}

int32_t sgb_plan_run_on(const SgbPlan *plan, const void *descriptor, const SgbLaunch *launch) {
    SgbPlan moved;
    SGB_REQUIRE(plan);
    SGB_TRY(sgb_plan_prepare_like(&moved, plan, descriptor));
    return sgb_plan_run(&moved, launch);
}

int32_t sgb_operation_run(const SgbOperation *operation, const SgbEngine *engine, const void *descriptor,
                          const SgbLaunch *launch) {
    SgbPlan plan;
    SGB_TRY(sgb_plan_prepare(&plan, operation, engine, descriptor));
    return sgb_plan_run(&plan, launch);
}
