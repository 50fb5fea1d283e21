#include "harness/compare.h"

#include <stdio.h>

#include "runtime/engine.h"

const char *const SKIP_REASONS[SKIPS] = {[SKIP_UNCOVERED] = "the forced variant does not cover the case",
                                         [SKIP_WORKSPACE] = "the call cannot run in less workspace",
                                         [SKIP_CAPTURE] = "the call cannot be captured in a graph",
                                         [SKIP_NOT_FORCED] = "--force leaves the kernel out",
                                         [SKIP_NO_GPU] = "they need a GPU, or take too long without one"};

typedef struct {
    const Comparison *comparison;
    const Table *table;
    Case c;
    bool forced; // by the engine or the case
    Score score;
} Run;

static bool on_gpu(const Comparison *comparison) {
    return !comparison->engine->cpu;
}

static void record(Run *t, const char *how) {
    if (sgb_context_synchronize(t->c.engine) != SGB_OK)
        die("%s, %s: %s: %s", t->c.info.kernel, how, t->c.about, sgb_last_error());
    t->score.compared++;
    t->score.differ += !case_matches(&t->c, how);
}

// False if it was refused for a reason that the case allows.
static bool ran(Run *t, int32_t status, bool cramped) {
    const bool uncovered = status == SGB_ERR_UNCOVERED && t->forced;
    const bool starved =
        status == SGB_ERR_INVALID_ARG && cramped && strstr(sgb_last_error(), "for full speed");
    t->score.skipped[cramped ? SKIP_WORKSPACE : SKIP_UNCOVERED] += uncovered || starved;
    if (status != SGB_OK && !uncovered && !starved)
        die("sgb_%s, %s: %s", t->c.operation->name, t->c.about, sgb_last_error());
    return status == SGB_OK;
}

static void run_planned(Run *t, const char *how) {
    case_reset(&t->c);
    ran(t, sgb_plan_run(t->c.plan, &t->c.launch), false);
    record(t, how);
}

// The legacy stream has no scratch to fall back on, and the odd start wastes some bytes.
static void run_cramped(Run *t, uint64_t bytes) {
    const SgbLaunch launch = {sizeof launch, SGB_STREAM_LEGACY, bytes ? t->c.launch.workspace + 1 : 0, bytes};
    case_reset(&t->c);
    if (ran(t, case_enqueue(&t->c, &launch), true))
        record(t, bytes ? "with a third of its workspace" : "with no workspace");
}

static void run_from_graph(Run *t) {
    const CuHandle stream = sgb_engine_stream(t->c.engine);
    if (t->c.operation->waits) {
        t->score.skipped[SKIP_CAPTURE]++;
        return;
    }
    graph_begin(stream);
    ran(t, case_enqueue(&t->c, &t->c.launch), false);
    const CuHandle graph = graph_end(stream);
    for (int replay = 0; replay < 2; replay++) {
        case_reset(&t->c);
        CUDA(cuGraphLaunch, graph, stream);
        record(t, "from a graph");
    }
    CUDA(cuGraphExecDestroy, graph);
}

static void run_moved(Run *t, bool aligned) {
    const Descriptor elsewhere = case_elsewhere(&t->c, aligned);
    SgbPlan *plan = NULL;
    case_reset(&t->c);
    if (ran(t, sgb_operation_plan(t->c.operation, t->c.engine, &elsewhere, &plan), false) &&
        ran(t, sgb_plan_run_on(plan, t->c.descriptor, &t->c.launch), false))
        record(t, "planned for other addresses");
    sgb_plan_destroy(plan);
}

// Batch invariance: growing batches of its rows, one call for each, make up the whole.
static void run_in_batches(Run *t) {
    static const int64_t BATCHES[] = {1, 2, 17, 33, 64, 128, 257, 1024, INT64_MAX};
    const Case *c = &t->c;
    case_reset(c);
    for (int64_t i = 0, row = 0, rows; row < c->rows; i++, row += rows) {
        Descriptor part;
        rows = sgb_min(BATCHES[i], c->rows - row);
        memcpy(&part, c->descriptor, sizeof part);
        c->narrow(&part, (Window){row, rows, 0, c->columns});
        if (!ran(t, sgb_operation_run(c->operation, c->engine, &part, &c->launch), false))
            return;
    }
    record(t, "in batches");
}

// False if what is forced does not cover the case.
static bool run_with_any_workspace(Run *t) {
    if (!ran(t, case_plan(&t->c), false))
        return false;
    table_reach(t->table, t->c.plan);
    bool expected = false;
    for (int i = 0; i < t->c.count; i++)
        expected = expected || t->c.buffers[i].expected;
    if (!expected)
        case_expect(&t->c, t->comparison->reference, NULL);
    run_planned(t, "as planned");
    for (int thirds = 1; t->c.info.workspace_bytes && thirds >= 0; thirds--)
        run_cramped(t, t->c.info.workspace_bytes / 3 * (uint64_t)thirds);
    return true;
}

static void run_each_variant(Run *t, int tier) {
    t->forced = true;
    for (int i = 0; !on_gpu(t->comparison) && sgb_cpu_path(i)->level != SGB_CPU_PLAIN; i++) {
        case_force(&t->c, sgb_cpu_path(i)->name);
        run_with_any_workspace(t);
    }
    const SgbKernelTable *kernels = t->table->op->kernels;
    SgbVariantName variant;
    for (int i = 0; on_gpu(t->comparison) && (variant = kernels->variant(i)).name; i++) {
        if ((variant.tier != SGB_ANY_TIER && variant.tier != tier) ||
            (kernels->has_variant && !kernels->has_variant(&t->c.engine->context.device, i)))
            continue;
        case_force(&t->c, variant.name);
        if (t->comparison->force && strcmp(t->comparison->force, variant.name) != 0 &&
            strcmp(t->comparison->force, variant.backend) != 0)
            t->score.skipped[SKIP_NOT_FORCED]++;
        else
            run_with_any_workspace(t);
    }
}

// The slower ways take turns. Seven is a period that no row's own cycles share.
static void compare_case(Run *t, const Row *row, int turn, SgbHash *digest) {
    const bool every_way = row->repeats > 0;
    const size_t force_at = t->c.operation->descriptor->force_at;
    t->forced = t->comparison->force || (force_at && sgb_word_at(t->c.descriptor, force_at));
    case_stage(&t->c, t->comparison->engine, NULL);
    bool covered = run_with_any_workspace(t);
    if (!covered &&
        row->use == DIGESTED) { // a digest needs every case, and any other kernel has the same bits
        case_force(&t->c, "");
        t->forced = false;
        covered = run_with_any_workspace(t);
    }
    if (!covered)
        return;
    if (row->use == DIGESTED) {
        case_hash(&t->c, digest);
        return;
    }
    const int tier = t->c.info.tier;
    for (int i = 0; i < row->repeats; i++)
        run_planned(t, "again");
    if (on_gpu(t->comparison) && (every_way || turn % 7 == 0))
        run_from_graph(t);
    if (every_way || turn % 7 == 1 || turn % 7 == 2)
        run_moved(t, turn % 7 == 1);
    if (t->c.narrow && row->use != EACH_KERNEL && (every_way || turn % 7 >= 5))
        run_in_batches(t);
    if (row->use == EACH_VARIANT && case_force(&t->c, NULL))
        run_each_variant(t, tier);
}

Table comparison_table(const Comparison *comparison, int op, uint64_t seed) {
    const SgbDevice hopper = sgb_typical_device(90);
    Table table = table_open(op, on_gpu(comparison) ? &comparison->engine->context.device : &hopper, seed);
    table.small = !on_gpu(comparison);
    table.producer = comparison->reference;
    return table;
}

// Gives SKIPS for a case that runs.
static Skip why_left_out(const Comparison *comparison, const Table *table, const Row *row, int i) {
    const SgbKernelInfo *kernel = table_kernel(table, row, i);
    const char *force = comparison->force;
    if (!on_gpu(comparison))
        return row->use == DIGESTED || (i + 1) * row->cpu_count / row->count > i * row->cpu_count / row->count
                   ? SKIPS
                   : SKIP_NO_GPU;
    return kernel && force && strcmp(force, kernel->variant) != 0 && strcmp(force, kernel->kernel_family) != 0
               ? SKIP_NOT_FORCED
               : SKIPS;
}

Score compare_row(const Comparison *comparison, const Table *table, const Row *row, SgbHash *digest) {
    Run t = {comparison, table};
    Table hollow = *table;
    hollow.hollow = true;
    for (int i = 0, size = table_size(table, row); i < size; i++) {
        const Skip why = why_left_out(comparison, table, row, i);
        if (comparison->progress)
            comparison->progress(row->name, i, size);
        if (!table_case(why == SKIPS ? table : &hollow, row, i, &t.c))
            continue;
        if (why == SKIPS)
            compare_case(&t, row, i, digest);
        else
            t.score.skipped[why]++;
        case_free(&t.c);
    }
    return t.score;
}

Score count_unreached(const Comparison *comparison, const Table *table) {
    Score score = {0};
    for (int i = 0; on_gpu(comparison) && !comparison->force && i < table->kernel_count; i++)
        if (!table->reached[i]) {
            fprintf(stderr, "\nno case reached %s\n", table->kernels[i].info.name);
            score.differ++;
        }
    return score;
}

void add_score(Score *total, Score score) {
    total->compared += score.compared;
    total->differ += score.differ;
    for (int i = 0; i < SKIPS; i++)
        total->skipped[i] += score.skipped[i];
}

int all_skipped(const Score *score) {
    int sum = 0;
    for (int i = 0; i < SKIPS; i++)
        sum += score->skipped[i];
    return sum;
}
