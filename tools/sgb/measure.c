#include "measure.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "base/sizes.h"
#include "cublas.h"
#include "harness/trial.h"
#include "workload.h"

enum { ROUNDS = 9, VARIANT_ROUNDS = 5, GRAPH_MICROSECONDS = 1500, HOST_CALLS = 200, FAR_BEHIND = 3 };

// Ours with a plan, or cuBLAS's.
typedef struct {
    const Workload *workload;
    SgbPlan *plan;
    Matmul *matmul;
    const char *name;
    double *result;
    CuHandle graph;
    int64_t calls;
    double times[ROUNDS], estimate;
    bool is_variant;
} Runner;

typedef struct {
    const Bench *bench;
    const Case *of;
    Runner runners[MOST_VARIANTS + 3];
    int count;
    SgbLaunch launch; // with the largest workspace that a plan asks for
} Race;

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return values[count / 2];
}

// Gives the plan's kernel, unless `force` does not cover the case.
static int32_t enter_ours(Race *race, const Workload *workload, const char *force, Timing *timing) {
    SgbProduct product = workload->product;
    SgbPlanInfo info = {.size = sizeof info};
    SgbPlan *plan = NULL;
    product.force = force;
    const int32_t status = sgb_product_plan(race->bench->engine, &product, &plan);
    if (status != SGB_OK)
        return status;
    must(sgb_plan_info(plan, &info));
    snprintf(timing->name, sizeof timing->name, "%s", info.kernel);
    if (info.workspace_bytes > race->launch.workspace_bytes)
        race->launch.workspace_bytes = info.workspace_bytes;
    race->runners[race->count++] = (Runner){workload, plan, .name = timing->name, .result = &timing->us};
    return SGB_OK;
}

static void enter_variants(Race *race, const Workload *workload, Measurement *result) {
    const SgbEngine *engine = race->bench->engine;
    const char *family = race->of->force ? race->of->force : race->bench->force;
    SgbKernelInfo previous = {0};
    for (int i = engine_info(engine).kernels - 1; i >= 0 && result->variant_count < MOST_VARIANTS; i--) {
        const SgbKernelInfo kernel = kernel_info(engine, i);
        if (kernel.role != SGB_KERNEL_PRODUCT || kernel.tier != race->of->tier ||
            strcmp(kernel.variant, previous.variant) == 0 ||
            (family && strcmp(family, kernel.kernel_family) != 0))
            continue;
        previous = kernel;
        Timing *timing = &result->variants[result->variant_count];
        const int32_t status = enter_ours(race, workload, kernel.variant, timing);
        if (status == SGB_ERR_UNCOVERED)
            continue;
        must(status);
        snprintf(timing->name, sizeof timing->name, "%s", kernel.variant);
        race->runners[race->count - 1].is_variant = true;
        result->variant_count++;
    }
}

static void enter_cublas(Race *race, const Workload *workload, bool unsplit, Measurement *result) {
    Matmul *matmul = matmul_create(&workload->product, unsplit);
    if (matmul)
        race->runners[race->count++] =
            (Runner){workload, .matmul = matmul, .name = "cuBLASLt",
                     .result = unsplit ? &result->unsplit_us : &result->baseline_us};
}

static void enqueue(const Race *race, const Runner *runner, int64_t call) {
    const SgbProduct p = workload_call(runner->workload, call);
    if (runner->plan)
        must(sgb_dense_plan_run(runner->plan, &(SgbDenseAddresses){p.out, p.a, p.b, p.c}, &race->launch));
    else
        matmul_enqueue(runner->matmul, &p, race->launch.stream);
}

static CuHandle capture(const Race *race, const Runner *runner, int64_t calls) {
    graph_begin(race->launch.stream);
    for (int64_t call = 0; call < calls; call++)
        enqueue(race, runner, call);
    return graph_end(race->launch.stream);
}

static void check(const Race *race, const Runner *runner) {
    const Case *of = race->of;
    workload_reset(runner->workload);
    enqueue(race, runner, 0);
    if (!workload_is_right(runner->workload, runner->plan != NULL))
        die("%s gave a wrong result for %s at %lld,%lld,%lld", runner->name, op_name(of->op),
            (long long)of->m, (long long)of->k, (long long)of->n);
}

// Enough calls to fill a graph's time, in whole turns through the weights. A variant that is far behind
// the planner's choice gets no graph, and its first estimate stands.
static void prepare_graph(const Race *race, Runner *runner) {
    const CuHandle trial = capture(race, runner, 2);
    graph_microseconds(trial, race->launch.stream);
    runner->estimate = graph_microseconds(trial, race->launch.stream) / 2;
    CUDA(cuGraphExecDestroy, trial);
    if (runner->is_variant && runner->estimate > FAR_BEHIND * race->runners[0].estimate)
        return;
    runner->calls = sgb_round_up(sgb_max(2, (int64_t)(GRAPH_MICROSECONDS / runner->estimate)),
                                 runner->workload->weight_copies);
    runner->graph = capture(race, runner, runner->calls);
}

// Ours goes through the layer's own entry point, which validates and plans every time.
static double host_microseconds(const Race *race, const Runner *runner) {
    const Case *of = race->of;
    const SgbProduct *p = &runner->workload->product;
    const bool swaps = of->op == SGB_BACKWARD_DW;
    const SgbGemm gemm = {p->out, swaps ? p->b : p->a, swaps ? p->a : p->b, 0, of->m, of->k, of->n, p->dtype,
                          0};
    const double start = sgb_seconds();
    for (int call = 0; call < HOST_CALLS; call++)
        if (runner->plan)
            must(layer_entry(of->op, of->tier)(race->bench->engine, &gemm));
        else
            matmul_enqueue(runner->matmul, p, race->launch.stream);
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
static void run(Race *race, int rounds) {
    static uint64_t random = 1;
    for (int i = 0; i < race->count; i++) {
        check(race, &race->runners[i]);
        if (!race->of->host_time)
            prepare_graph(race, &race->runners[i]);
    }
    for (int round = -1; round < rounds; round++) {
        shuffle(race, &random);
        for (Runner *runner = race->runners; runner < race->runners + race->count; runner++)
            runner->times[sgb_max(round, 0)] = time_once(race, runner);
    }
    for (Runner *runner = race->runners; runner < race->runners + race->count; runner++) {
        *runner->result = median(runner->times, rounds);
        if (runner->graph)
            CUDA(cuGraphExecDestroy, runner->graph);
        sgb_plan_destroy(runner->plan);
        matmul_destroy(runner->matmul);
    }
}

void measure(const Bench *bench, const Case *of, bool every_variant, Measurement *result) {
    Race race = {bench, of,
                 .launch = {.size = sizeof race.launch, .stream = sgb_engine_stream(bench->engine)}};
    // The scalar tier's rival is f32, whatever our operands are.
    const bool widened = of->tier == SGB_TIER_SCALAR && of->dtype != SGB_F32;
    Workload ours = workload_create(bench->engine, bench->reference, of, of->dtype);
    Workload theirs = widened ? workload_create(bench->engine, bench->reference, of, SGB_F32) : ours;
    const SgbProduct *p = &ours.product;
    *result = (Measurement){.flops = 2.0 * (double)p->m * (double)p->n * (double)p->k,
                            .bytes = (double)((p->m + p->n) * p->k * sgb_type_size(p->dtype) +
                                              p->m * p->n * sgb_type_size(p->out_dtype) * (p->c ? 2 : 1))};
    must(enter_ours(&race, &ours, of->force, &result->ours));
    enter_cublas(&race, &theirs, false, result);
    enter_cublas(&race, &theirs, true, result);
    if (every_variant && !of->host_time)
        enter_variants(&race, &ours, result);
    must(sgb_alloc(bench->engine, race.launch.workspace_bytes, &race.launch.workspace));
    run(&race, every_variant ? VARIANT_ROUNDS : ROUNDS);
    must(sgb_free(bench->engine, race.launch.workspace));
    workload_free(&ours);
    if (widened)
        workload_free(&theirs);
}

double measure_copy_rate(const Bench *bench) {
    const size_t bytes = 1 << 30;
    const CuHandle stream = sgb_engine_stream(bench->engine);
    uint64_t memory = 0;
    double times[ROUNDS];
    must(sgb_alloc(bench->engine, 2 * bytes, &memory));
    for (int i = 0; i < ROUNDS; i++) {
        must(sgb_engine_synchronize(bench->engine));
        const double start = sgb_seconds();
        for (int copy = 0; copy < 8; copy++)
            CUDA(cuMemcpyDtoDAsync, memory, memory + bytes, bytes, stream);
        must(sgb_engine_synchronize(bench->engine));
        times[i] = 1e6 * (sgb_seconds() - start) / 8;
    }
    must(sgb_free(bench->engine, memory));
    return 2.0 * (double)bytes / median(times, ROUNDS);
}
