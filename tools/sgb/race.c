#include "race.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "base/sizes.h"
#include "harness/values.h"

enum {
    VARIANT_ROUNDS = 5,
    GRAPH_MICROSECONDS = 1500,
    SLOW_MICROSECONDS = 50000,
    HOST_CALLS = 200,
    FAR_BEHIND = 3
};

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return values[count / 2];
}

static void destroy_plan(const Runner *runner) {
    sgb_plan_destroy(runner->own);
}

void race_enter_plan(Race *race, Runner runner, SgbPlan *plan, const char *variant) {
    Measurement *result = race->result;
    Timing *timing = variant ? &result->variants[result->variant_count++] : &result->ours;
    SgbPlanInfo info = {.size = sizeof info};
    must(sgb_plan_info(plan, &info));
    snprintf(timing->name, sizeof timing->name, "%s", variant ? variant : info.kernel);
    if (info.workspace_bytes > race->launch.workspace_bytes)
        race->launch.workspace_bytes = info.workspace_bytes;
    runner.name = timing->name;
    runner.result = &timing->us;
    runner.own = plan;
    runner.release = destroy_plan;
    runner.is_variant = variant != NULL;
    race->runners[race->count++] = runner;
}

Timing *race_enter_extra(Race *race, Runner runner) {
    Timing *timing = &race->result->extras[race->result->extra_count++];
    snprintf(timing->name, sizeof timing->name, "%s", runner.name);
    runner.result = &timing->us;
    race->runners[race->count++] = runner;
    return timing;
}

void race_enter_variants(Race *race, uint32_t family, int32_t (*enter)(Race *, const void *, const char *),
                         const void *work) {
    const SgbEngine *engine = race->bench->engine;
    const char *only = race->of->force ? race->of->force : race->bench->force;
    SgbKernelInfo previous = {0};
    for (int i = engine_info(engine).kernels - 1; i >= 0 && race->result->variant_count < MOST_VARIANTS;
         i--) {
        const SgbKernelInfo kernel = kernel_info(engine, i);
        if (kernel.family != family || kernel.role != SGB_KERNEL_PRODUCT || kernel.tier != race->of->tier ||
            strcmp(kernel.variant, previous.variant) == 0 ||
            (only && strcmp(only, kernel.kernel_family) != 0))
            continue;
        previous = kernel;
        const int32_t status = enter(race, work, kernel.variant);
        if (status != SGB_ERR_UNCOVERED)
            must(status);
    }
}

static CuHandle capture(const Race *race, const Runner *runner, int64_t calls) {
    graph_begin(race->launch.stream);
    for (int64_t call = 0; call < calls; call++)
        runner->enqueue(runner, call, &race->launch);
    return graph_end(race->launch.stream);
}

// Enough calls to fill a graph's time, in whole turns through the weights. A variant that is far behind
// the planner's choice gets no graph, and its first estimate stands. So does that of a very slow call.
static void prepare_graph(const Race *race, Runner *runner) {
    const int calls = race->of->family == SGB_FAMILY_QR ? 1 : 2;
    const CuHandle trial = capture(race, runner, calls);
    runner->estimate = graph_microseconds(trial, race->launch.stream) / calls;
    if (runner->estimate < SLOW_MICROSECONDS)
        runner->estimate = graph_microseconds(trial, race->launch.stream) / calls;
    CUDA(cuGraphExecDestroy, trial);
    if (runner->estimate >= SLOW_MICROSECONDS ||
        (runner->is_variant && runner->estimate > FAR_BEHIND * race->runners[0].estimate))
        return;
    runner->calls = sgb_round_up(sgb_max(2, (int64_t)(GRAPH_MICROSECONDS / runner->estimate)),
                                 sgb_max(runner->copies, 1));
    runner->graph = capture(race, runner, runner->calls);
}

static double host_microseconds(const Race *race, const Runner *runner) {
    const double start = sgb_seconds();
    for (int call = 0; call < HOST_CALLS; call++)
        runner->enqueue(runner, 0, &race->launch);
    const double seconds = sgb_seconds() - start;
    must(sgb_engine_synchronize(race->bench->engine));
    return 1e6 * seconds / HOST_CALLS;
}

static double time_once(const Race *race, const Runner *runner) {
    if (race->of->host_time)
        return host_microseconds(race, runner);
    return runner->graph ? graph_microseconds(runner->graph, race->launch.stream) / (double)runner->calls
                         : runner->estimate;
}

static void shuffle(Race *race, uint64_t *random) {
    for (int i = 1; i < race->count; i++) {
        Runner *other = &race->runners[random_between(random, 0, i)];
        const Runner moved = *other;
        *other = race->runners[i];
        race->runners[i] = moved;
    }
}

// The first round warms up. A GPU at its power limit runs faster after a frugal kernel than after a
// hungry one, so every round has an order of its own.
void race_run(Race *race) {
    static uint64_t random = 1;
    const SgbEngine *engine = race->bench->engine;
    const Case *of = race->of;
    const int rounds = race->result->variant_count ? VARIANT_ROUNDS : RACE_ROUNDS;
    Runner *const end = race->runners + race->count;
    race->launch.size = sizeof race->launch;
    race->launch.stream = sgb_engine_stream(engine);
    must(sgb_alloc(engine, race->launch.workspace_bytes, &race->launch.workspace));
    for (Runner *runner = race->runners; runner < end; runner++) {
        if (runner->is_right && !runner->is_right(runner, &race->launch))
            die("%s gave a wrong result for %s at %lld,%lld,%lld", runner->name, op_name(of),
                (long long)of->m, (long long)of->k, (long long)of->n);
        if (!of->host_time)
            prepare_graph(race, runner);
    }
    for (int round = -1; round < rounds; round++) {
        shuffle(race, &random);
        for (Runner *runner = race->runners; runner < end; runner++)
            runner->times[sgb_max(round, 0)] = time_once(race, runner);
    }
    for (Runner *runner = race->runners; runner < end; runner++) {
        *runner->result = median(runner->times, rounds);
        if (runner->graph)
            CUDA(cuGraphExecDestroy, runner->graph);
        if (runner->release)
            runner->release(runner);
    }
    must(sgb_free(engine, race->launch.workspace));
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
