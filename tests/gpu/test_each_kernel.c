// One small case for every kernel, which is few enough to run under compute-sanitizer.
// Usage: test_each_kernel gpu [OP]
#include <math.h>
#include <stdlib.h>

#include "harness/compare.h"
#include "runtime/engine.h"
#include "runtime/plan.h"
#include "support/subject.h"

// Enough for a ring of stages to go round.
static const double WANTED_BYTES = 1 << 19;

static SgbEngine *engine; // with every variant

typedef struct {
    const Row *row;
    int index;
    const char *force;
    double misfit;
} Pick;

static void consider(const Table *table, const Case *c, Pick pick, Pick *picks) {
    SgbPlan *plan = NULL;
    if (pick.force && !case_force(c, pick.force))
        return;
    const Descriptor elsewhere = case_elsewhere(c, false);
    if (sgb_operation_plan(c->operation, engine, &elsewhere, &plan) != SGB_OK)
        return;
    memset(table->reached, 0, (size_t)table->kernel_count * sizeof *table->reached);
    table_reach(table, plan);
    sgb_plan_destroy(plan);
    pick.misfit = fabs(log((case_bytes(c) + 1) / WANTED_BYTES));
    for (int i = 0; i < table->kernel_count; i++)
        if (table->reached[i] && (!picks[i].row || pick.misfit < picks[i].misfit))
            picks[i] = pick;
}

static void pick_cases(Table table, Pick *picks) {
    const SgbKernelTable *kernels = table.op->kernels;
    Case c;
    table.hollow = true;
    for (const Row *row = table.rows; row->name; row++)
        for (int i = 0; row->use != TIMED && i < table_size(&table, row); i++) {
            if (!table_case(&table, row, i, &c))
                continue;
            consider(&table, &c, (Pick){row, i}, picks);
            for (int v = 0; row->use == EACH_VARIANT && kernels->variant(v).name; v++)
                consider(&table, &c, (Pick){row, i, kernels->variant(v).name}, picks);
            case_free(&c);
        }
}

static void each_kernel_runs_and_has_the_references_bytes(void **state) {
    const int op = (int)((const SgbOp *const *)*state - sgb_ops);
    const Comparison comparison = {engine, subject.reference};
    assert_ok(sgb_engine_load(engine, sgb_ops[op]->family));
    assert_ok(sgb_engine_load(subject.reference, sgb_ops[op]->family));
    Table table = comparison_table(&comparison, op, test_seed());
    Pick *picks = must_allocate((size_t)table.kernel_count, sizeof *picks);
    pick_cases(table, picks);
    memset(table.reached, 0, (size_t)table.kernel_count * sizeof *table.reached);
    for (const Pick *pick = picks; pick < picks + table.kernel_count; pick++) {
        Case c;
        if (!pick->row || table.reached[pick - picks] || !table_case(&table, pick->row, pick->index, &c))
            continue;
        if (pick->force)
            case_force(&c, pick->force);
        case_stage(&c, engine, subject.reference);
        assert_ok(case_plan(&c));
        table_reach(&table, c.plan);
        assert_true(case_passes(&c, &c.launch, "as planned"));
        case_free(&c);
    }
    print_message("%d kernels\n", table.kernel_count);
    assert_int_equal(count_unreached(&comparison, &table).differ, 0);
    free(picks);
    table_close(&table);
}

int main(int argc, char **argv) {
    struct CMUnitTest tests[SGB_OP_COUNT];
    for (int i = 0; i < SGB_OP_COUNT; i++)
        tests[i] = (struct CMUnitTest){sgb_ops[i]->name, each_kernel_runs_and_has_the_references_bytes,
                                       .initial_state = (void *)&sgb_ops[i]};
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    subject_open(argc > 2 ? 2 : argc, argv);
    const SgbEngineOptions options = {sizeof options, .families = SGB_FAMILY_NONE,
                                      .flags = SGB_ENGINE_EVERY_VARIANT};
    must(sgb_engine_create_with(&options, &engine));
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    sgb_engine_destroy(engine);
    return subject_close(failures);
}
