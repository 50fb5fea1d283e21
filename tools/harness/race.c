#include "harness/race.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "harness/cublas.h"

enum {
    VARIANT_ROUNDS = 5,
    GRAPH_MICROSECONDS = 1500,
    SLOW_MICROSECONDS = 50000,
    HOST_CALLS = 200,
    FAR_BEHIND = 3
};

typedef struct Runner Runner;
struct Runner {
    double *result; // runners that share one give it their best time
    const Workload *work;
    SgbPlan *plan;      // ours, or else
    Baseline baseline;  // which names either
    const Runner *next; // runs after each call
    bool is_variant;

    CuHandle graph;
    int64_t calls;
    double times[RACE_ROUNDS], estimate;
};

// The first runner is the planner's choice, on the first workload.
struct Race {
    const Bench *bench;
    const Row *row;
    Measurement *result;
    Runner runners[SGB_MOST_VARIANTS + MOST_EXTRAS + MATMUL_CHOICES + 1];
    Workload *works[MOST_EXTRAS + 2];
    int count, work_count;
    SgbLaunch launch; // with the largest workspace that a plan asks for
};

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return values[count / 2];
}

static const Workload *add_work(Race *race, const Case *c) {
    if (!c)
        return race->works[0];
    return race->works[race->work_count++] = workload_create(c, race->bench->engine, race->bench->reference);
}

// NULL if what is forced does not cover the case. A timing without a name gets the kernel's.
static Runner *enter_plan(Race *race, const Workload *work, Timing *timing, const char *name) {
    SgbPlan *plan = NULL;
    SgbPlanInfo info = {.size = sizeof info};
    const int32_t status =
        sgb_operation_plan(work->c.operation, race->bench->engine, work->c.descriptor, &plan);
    if (status == SGB_ERR_UNCOVERED && name)
        return NULL;
    must(status);
    must(sgb_plan_info(plan, &info));
    snprintf(timing->name, sizeof timing->name, "%s", name ? name : info.kernel);
    if (info.workspace_bytes > race->launch.workspace_bytes)
        race->launch.workspace_bytes = info.workspace_bytes;
    race->runners[race->count] = (Runner){&timing->us, work, plan, {timing->name}};
    return &race->runners[race->count++];
}

static void enter_variants(Race *race) {
    const Case *c = &race->works[0]->c;
    const SgbKernelTable *kernels = sgb_ops[sgb_op_index(c->operation->family)]->kernels;
    const char *only = race->row->force ? race->row->force : race->bench->force;
    Measurement *result = race->result;
    SgbVariantName variant;
    for (int i = 0; (variant = kernels->variant(i)).name && case_force(c, variant.name); i++) {
        if ((variant.tier != SGB_ANY_TIER && variant.tier != c->label.tier) ||
            (only && strcmp(only, variant.backend) != 0) ||
            (i > 0 && strcmp(variant.name, kernels->variant(i - 1).name) == 0))
            continue;
        Runner *runner =
            enter_plan(race, race->works[0], &result->variants[result->variant_count], variant.name);
        if (runner) {
            runner->is_variant = true;
            result->variant_count++;
        }
    }
}

void race_enter_baseline(Race *race, Baseline baseline) {
    race->runners[race->count++] = (Runner){&race->result->baseline_us, race->works[0], NULL, baseline};
}

void race_enter_cublas(Race *race, const Case *gemm, bool unsplit_too) {
    const Workload *work = add_work(race, gemm);
    const SgbProduct *p = work->c.descriptor;
    const Tolerance tolerance = {p->out_dtype,
                                 p->dtype == SGB_F32 ? 5e-5 : 1e-2}; // TF32 would be off by about 3e-4
    for (MatmulChoice choice = MATMUL_FIRST; choice < (unsplit_too ? MATMUL_CHOICES : 1); choice++) {
        void *matmul = matmul_create(p, choice);
        if (matmul)
            race->runners[race->count++] =
                (Runner){choice != MATMUL_FIRST ? &race->result->unsplit_us : &race->result->baseline_us,
                         work,
                         NULL,
                         {"cuBLASLt", matmul_enqueue, matmul_destroy, matmul, tolerance}};
    }
}

void race_enter_extra(Race *race, const char *name, const Case *c, bool then_ours) {
    Timing *timing = &race->result->extras[race->result->extra_count++];
    Runner *runner = enter_plan(race, add_work(race, c), timing, name);
    if (!runner)
        die("%s", sgb_last_error());
    runner->next = then_ours ? race->runners : NULL;
    timing->bytes = then_ours ? 0 : case_bytes(c);
}

static void enqueue(const Race *race, const Runner *runner, int64_t call) {
    for (; runner; runner = runner->next) {
        const Descriptor descriptor = workload_call(runner->work, call);
        if (runner->plan)
            must(sgb_plan_run_on(runner->plan, &descriptor, &race->launch));
        else
            runner->baseline.enqueue(runner->baseline.own, &descriptor, race->launch.stream);
    }
}

static void check(const Race *race, const Runner *runner) {
    const Label *label = &race->result->label;
    workload_reset(runner->work);
    enqueue(race, runner, 0);
    if (!workload_is_right(runner->work, runner->baseline.tolerance))
        die("%s gave a wrong result for %s at %lld,%lld,%lld", runner->baseline.name, label->op,
            (long long)label->m, (long long)label->k, (long long)label->n);
}

static CuHandle capture(const Race *race, const Runner *runner, int64_t calls) {
    graph_begin(race->launch.stream);
    for (int64_t call = 0; call < calls; call++)
        enqueue(race, runner, call);
    return graph_end(race->launch.stream);
}

// Enough calls to fill a graph's time, in whole turns through the weights. A variant that is far behind
// the planner's choice gets no graph, and its first estimate stands. So does that of a very slow call.
static void prepare_graph(const Race *race, Runner *runner) {
    const int calls = runner->work->c.buffers[0].consumed ? 1 : 2;
    const CuHandle trial = capture(race, runner, calls);
    runner->estimate = graph_microseconds(trial, race->launch.stream) / calls;
    if (runner->estimate < SLOW_MICROSECONDS)
        runner->estimate = graph_microseconds(trial, race->launch.stream) / calls;
    CUDA(cuGraphExecDestroy, trial);
    if (runner->estimate >= SLOW_MICROSECONDS ||
        (runner->is_variant && runner->estimate > FAR_BEHIND * race->runners[0].estimate))
        return;
    runner->calls = sgb_round_up(sgb_max(2, (int64_t)(GRAPH_MICROSECONDS / runner->estimate)),
                                 (runner->next ? runner->next : runner)->work->copies);
    runner->graph = capture(race, runner, runner->calls);
}

static double host_microseconds(const Race *race, const Runner *runner) {
    const Case *c = &runner->work->c;
    const double start = sgb_seconds();
    for (int call = 0; call < HOST_CALLS; call++)
        if (runner->plan)
            race->row->host_call(c);
        else
            runner->baseline.enqueue(runner->baseline.own, c->descriptor, race->launch.stream);
    const double seconds = sgb_seconds() - start;
    must(sgb_engine_synchronize(race->bench->engine));
    return 1e6 * seconds / HOST_CALLS;
}

static double time_once(const Race *race, const Runner *runner) {
    if (race->row->host_call)
        return host_microseconds(race, runner);
    return runner->graph ? graph_microseconds(runner->graph, race->launch.stream) / (double)runner->calls
                         : runner->estimate;
}

// The first round warms up. A GPU at its power limit runs faster after a frugal kernel than after a
// hungry one, so every round has an order of its own.
static void run_rounds(Race *race, int rounds) {
    static uint64_t random = 1;
    int order[SGB_COUNT(race->runners)] = {0};
    for (int round = -1; round < rounds; round++) {
        for (int i = 0; i < race->count; i++) {
            const int64_t other = random_between(&random, 0, i);
            order[i] = order[other];
            order[other] = i;
        }
        for (int i = 0; i < race->count; i++)
            race->runners[order[i]].times[sgb_max(round, 0)] = time_once(race, &race->runners[order[i]]);
    }
}

void race_case(const Bench *bench, const Case *c, const Draw *draw, bool every_variant, Measurement *result) {
    Race race = {bench, draw->row, result, .launch = {sizeof race.launch, sgb_engine_stream(bench->engine)}};
    *result = (Measurement){c->label};
    case_force(c, race.row->force);
    enter_plan(&race, add_work(&race, c), &result->ours, NULL);
    if (race.row->enter_rivals)
        race.row->enter_rivals(&race, &race.works[0]->c, draw);
    if (every_variant && !race.row->host_call)
        enter_variants(&race);

    const int rounds = result->variant_count ? VARIANT_ROUNDS : RACE_ROUNDS;
    Runner *const end = race.runners + race.count;
    must(sgb_alloc(bench->engine, race.launch.workspace_bytes, &race.launch.workspace));
    for (Runner *runner = race.runners; runner < end; runner++) {
        check(&race, runner);
        if (!race.row->host_call)
            prepare_graph(&race, runner);
    }
    run_rounds(&race, rounds);
    for (Runner *runner = race.runners; runner < end; runner++) {
        const double time = median(runner->times, rounds);
        *runner->result = *runner->result > 0 ? fmin(*runner->result, time) : time;
        if (runner->graph)
            CUDA(cuGraphExecDestroy, runner->graph);
        if (runner->baseline.release)
            runner->baseline.release(runner->baseline.own);
        sgb_plan_destroy(runner->plan);
    }
    must(sgb_free(bench->engine, race.launch.workspace));
    while (race.work_count > 0)
        workload_free(race.works[--race.work_count]);
}

double measure_copy_rate(const Bench *bench) {
    const size_t bytes = 1 << 30;
    const CuHandle stream = sgb_engine_stream(bench->engine);
    uint64_t memory = 0;
    double times[RACE_ROUNDS];
    must(sgb_alloc(bench->engine, 2 * bytes, &memory));
    for (int i = 0; i < RACE_ROUNDS; i++) {
        must(sgb_engine_synchronize(bench->engine));
        const double start = sgb_seconds();
        for (int copy = 0; copy < 8; copy++)
            CUDA(cuMemcpyDtoDAsync, memory, memory + bytes, bytes, stream);
        must(sgb_engine_synchronize(bench->engine));
        times[i] = 1e6 * (sgb_seconds() - start) / 8;
    }
    must(sgb_free(bench->engine, memory));
    return 2.0 * (double)bytes / median(times, RACE_ROUNDS);
}
