// Validate, plan, launch.
#include "ops/dense/run.h"

#include <stdio.h>

#include "base/error.h"
#include "runtime/launch.h"
#include "runtime/plan.h"

// A request that has been checked and, for a GPU, given its best choice.
typedef struct {
    SgbGemmProblem problem;
    const SgbCpuPath *cpu;
    SgbForce force;
    SgbChoice choice;
} Planned;

typedef struct {
    SgbPlan base;
    SgbDenseRequest request;
    Planned planned;
} DensePlan;

static int32_t check(const SgbEngine *engine, const SgbDenseRequest *request, SgbWorkspace workspace,
                     SgbGemmProblem *problem) {
    SGB_TRY(sgb_dense_check(request, workspace, problem));
    if (!engine->cpu)
        sgb_dense_normalise(problem);
    return SGB_OK;
}

static int32_t choose(const SgbEngine *engine, Planned *planned, uint64_t workspace_bytes) {
    return engine->cpu ? SGB_OK
                       : sgb_dense_choose(&engine->context.device, &planned->problem, planned->force,
                                          workspace_bytes, &planned->choice);
}

static int32_t make_plan(const SgbEngine *engine, const SgbDenseRequest *request, SgbWorkspace workspace,
                         Planned *planned) {
    const char *force = request->product.force;
    *planned = (Planned){.cpu = engine->cpu, .force = engine->force};
    SGB_TRY(check(engine, request, workspace, &planned->problem));
    if (force)
        SGB_TRY(engine->cpu ? sgb_find_cpu_path(force, &planned->cpu)
                            : sgb_dense_force(&engine->context.device, force, &planned->force));
    return choose(engine, planned, UINT64_MAX);
}

static int32_t enqueue(SgbCall *call, Planned *planned) {
    const SgbGemmProblem *problem = &planned->problem;
    SGB_TRY(sgb_call_want_workspace(call, planned->choice.workspace_bytes));
    if (planned->choice.workspace_bytes > call->workspace.bytes)
        SGB_TRY(choose(call->engine, planned, call->workspace.bytes));
    const int64_t limit = sgb_dense_batch_limit(problem, &planned->choice);
    for (int64_t first = 0; first < problem->batch; first += limit) {
        const SgbGemmProblem part = sgb_part_of_batch(problem, first, sgb_min(limit, problem->batch - first));
        SgbSteps steps;
        sgb_dense_steps(&call->engine->context.device, &part, &planned->choice, call->workspace.base, &steps);
        SGB_TRY(sgb_call_launch(call, SGB_DENSE, steps.at, steps.count));
    }
    return SGB_OK;
}

static int32_t execute(SgbCall *call, Planned *planned) {
    if (sgb_writes_nothing(&planned->problem))
        return SGB_OK;
    if (planned->cpu)
        return sgb_cpu_gemm(&planned->problem, call->engine->arithmetic, planned->cpu, call->engine->threads);
    SGB_TRY(sgb_call_begin(call));
    return sgb_call_end(call, enqueue(call, planned));
}

int32_t sgb_dense_run(const SgbEngine *engine, const SgbDenseRequest *request, const SgbLaunch *launch) {
    SgbCall call;
    Planned planned;
    SGB_TRY(sgb_engine_require(engine, SGB_DENSE));
    SGB_TRY(sgb_call_prepare(&call, engine, launch));
    SGB_TRY(make_plan(engine, request, call.workspace, &planned));
    return execute(&call, &planned);
}

static int32_t run_kept(const DensePlan *plan, const SgbDenseRequest *request, const SgbLaunch *launch) {
    const SgbEngine *engine = plan->base.engine;
    SgbCall call;
    Planned planned = plan->planned;
    SGB_TRY(sgb_call_prepare(&call, engine, launch));
    SGB_TRY(check(engine, request, call.workspace, &planned.problem));
    if (!sgb_dense_same_needs(&plan->planned.problem, &planned.problem))
        SGB_TRY(choose(engine, &planned, UINT64_MAX));
    return execute(&call, &planned);
}

static int32_t run_as_planned(const SgbPlan *plan, const SgbLaunch *launch) {
    const DensePlan *dense = (const DensePlan *)plan;
    return run_kept(dense, &dense->request, launch);
}

int32_t sgb_dense_plan_run(const SgbPlan *plan, const SgbDenseAddresses *addresses, const SgbLaunch *launch) {
    SGB_REQUIRE(plan);
    SGB_REQUIRE(addresses);
    if (plan->family != SGB_DENSE)
        return sgb_fail(SGB_ERR_INVALID_ARG, "the plan is of family 0x%x, not SGB_FAMILY_DENSE",
                        1U << plan->family);
    const DensePlan *dense = (const DensePlan *)plan;
    SgbDenseRequest request = dense->request;
    request.product.out = addresses->out;
    request.product.a = addresses->a;
    request.product.b = addresses->b;
    request.product.c = request.ones ? addresses->out : addresses->c;
    if (!request.product.c != !dense->request.product.c)
        return sgb_fail(SGB_ERR_INVALID_ARG, "c is 0x%" PRIx64 ", but the plan was made %s an addend",
                        addresses->c, request.product.c ? "without" : "with");
    return run_kept(dense, &request, launch);
}

static void describe(const SgbEngine *engine, const Planned *planned, SgbPlanInfo *info) {
    const SgbGemmProblem *p = &planned->problem;
    const SgbChoice *choice = &planned->choice;
    if (sgb_writes_nothing(p)) {
        snprintf(info->kernel, sizeof info->kernel, "none");
    } else if (planned->cpu) {
        snprintf(info->kernel, sizeof info->kernel, "gemm_cpu_%s", planned->cpu->name);
    } else {
        sgb_plan_name(info, engine, SGB_DENSE,
                      choice->variant ? sgb_dense_slot(choice->variant, p->b.type, sgb_dense_layouts(p))
                                      : SGB_SLOT_SUM_SEGMENTS);
        info->workspace_bytes = choice->workspace_bytes;
        info->launches = (int32_t)(sgb_ceil_div(p->batch, sgb_dense_batch_limit(p, choice)) *
                                   (1 + choice->copies_a + choice->copies_b + choice->split_k));
    }
}

int32_t sgb_dense_plan(const SgbEngine *engine, const SgbDenseRequest *request, SgbPlan **plan) {
    Planned planned;
    SGB_TRY(sgb_engine_require(engine, SGB_DENSE));
    SGB_TRY(make_plan(engine, request, (SgbWorkspace){0}, &planned));
    DensePlan *dense = sgb_allocate(1, sizeof *dense);
    if (!dense)
        return SGB_ERR_NO_MEMORY;
    *dense = (DensePlan){{.engine = engine, .family = SGB_DENSE, .run = run_as_planned}, *request, planned};
    dense->request.product.force = NULL; // the caller's string need not outlive this call
    describe(engine, &planned, &dense->base.info);
    sgb_plan_guarantee(&dense->base, request->product.tier, request->product.dtype);
    *plan = &dense->base;
    return SGB_OK;
}
