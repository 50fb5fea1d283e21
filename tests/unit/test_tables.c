// Every op's table of cases, on a recording driver.
#include "harness/table.h"
#include "support/fake_cuda.h"
#include "support/mutation.h"

static const SgbLaunch ROOMY = {sizeof ROOMY, 0, (UINT64_C(1) << 56) + 1, UINT64_C(1) << 40};
static SgbEngine *engine;

typedef void Visit(const Table *table, const Row *row, Case *c);

// Visits about `per_row` cases of each row, or all for 0. Their descriptors have addresses that hold nothing.
static void walk(const Table *table, int per_row, Visit *visit) {
    for (const Row *row = table->rows; row->name; row++) {
        const int size = table_size(table, row);
        Case c;
        for (int i = 0; i < size; i += per_row ? size / per_row | 1 : 1)
            if (table_case(table, row, i, &c)) {
                const Descriptor elsewhere = case_elsewhere(&c, false);
                memcpy(c.descriptor, &elsewhere, sizeof elsewhere);
                c.engine = engine;
                visit(table, row, &c);
                case_free(&c);
            }
    }
}

static Table hollow_table(int op, uint64_t seed) {
    Table table = table_open(op, &engine->context.device, seed);
    table.hollow = true;
    return table;
}

static void start(int arch, uint32_t flags) {
    fake_reset(arch);
    assert_ok(fake_engine((SgbEngineOptions){.families = flags & SGB_ENGINE_ON_DEMAND ? 0 : SGB_ALL_FAMILIES,
                                             .flags = flags | SGB_ENGINE_EVERY_VARIANT,
                                             .scratch_bytes = SGB_NO_SCRATCH},
                          &engine));
}

static void stop(void) {
    sgb_engine_destroy(engine);
    assert_fake_is_clean();
}

static void walk_all(int arch, uint32_t flags, int per_row, Visit *visit) {
    const uint64_t seed = test_seed();
    start(arch, flags);
    for (int op = 0; op < SGB_OP_COUNT; op++) {
        Table table = hollow_table(op, seed);
        walk(&table, per_row, visit);
        table_close(&table);
    }
    stop();
}

// False if the case is forced on a kernel that does not cover it.
static bool planned(const Row *row, Case *c) {
    sgb_plan_destroy(c->plan);
    const int32_t status = sgb_operation_plan(c->operation, engine, c->descriptor, &c->plan);
    if (status == SGB_ERR_UNCOVERED && (row->use == EACH_KERNEL || row->use == EACH_VARIANT))
        return false;
    assert_ok(status);
    assert_ok(sgb_plan_info(c->plan, &c->info));
    return true;
}

static void check_description(const Table *table, const Row *row, Case *c) {
    (void)table;
    if (!planned(row, c))
        return;
    bool named = c->info.launches == 0 && strcmp(c->info.kernel, "none") == 0;
    fake.launch_count = 0;
    assert_ok(sgb_plan_run(c->plan, &(SgbLaunch){sizeof ROOMY, 0, ROOMY.workspace, c->info.workspace_bytes}));
    assert_int_equal(fake.launch_count, c->info.launches);
    for (int i = 0; i < sgb_min(fake.launch_count, FAKE_LAUNCHES_KEPT); i++)
        named = named || strcmp(fake.launches[i].kernel, c->info.kernel) == 0;
    assert_true((named || fake.launch_count > FAKE_LAUNCHES_KEPT) && c->info.run_to_run);
}

TEST(a_plan_tells_what_runs) {
    walk_all(90, 0, 60, check_description);
    walk_all(90, SGB_ENGINE_SPECIALIZED, 60, check_description);
    walk_all(86, 0, 60, check_description);
}

static const SgbOperation *seen[256];
static int seen_count;

static void reach(const Table *table, const Row *row, Case *c) {
    int known = 0;
    while (known < seen_count && seen[known] != c->operation)
        known++;
    seen[known] = c->operation;
    seen_count += known == seen_count;
    if (row->use != TIMED && planned(row, c))
        table_reach(table, c->plan);
    const char *name = NULL;
    for (int i = 0; row->use == EACH_VARIANT && (name = table->op->kernels->variant(i).name); i++)
        if (case_force(c, name) && planned(row, c))
            table_reach(table, c->plan);
}

// sgb verify fails otherwise, on a GPU that CI lacks.
TEST(the_compared_cases_reach_every_operation_and_kernel) {
    static const int ARCHS[] = {80, 86, 90, 120};
    for (size_t i = 0; i < 2 * SGB_COUNT(ARCHS); i++) {
        start(ARCHS[i / 2], i % 2 ? SGB_ENGINE_SPECIALIZED : 0);
        for (int op = 0; op < SGB_OP_COUNT; op++) {
            Table table = hollow_table(op, test_seed() + i);
            int operations = 0;
            seen_count = 0;
            walk(&table, 0, reach);
            while (table.op->operations[operations])
                operations++;
            assert_true(seen_count == operations || table.kernel_count == 0);
            for (int j = 0; j < table.kernel_count; j++)
                if (!table.reached[j])
                    fail_msg("no case reaches %s on sm_%d", table.kernels[j].info.name, ARCHS[i / 2]);
            table_close(&table);
        }
        stop();
    }
}

TEST(each_op_is_in_its_place_and_has_a_digest_and_a_suite) {
    for (int op = 0; op < SGB_OP_COUNT; op++) {
        unsigned uses = 0;
        for (const Row *row = op_rows(op); row->name; row++)
            uses |= 1U << row->use;
        assert_true(uses >> DIGESTED & 1 && uses >> TIMED & 1);
        assert_true(sgb_ops[op]->family == 1U << op && sgb_ops[op]->needs < 1U << op);
    }
}

static void fail_each_call(const Table *table, const Row *row, Case *c) {
    (void)table;
    for (long failing = 1; planned(row, c) && c->info.launches < 20; failing++) {
        fake.failed = NULL;
        fake.failing_call = fake.calls + failing;
        const int32_t status = case_enqueue(c, &ROOMY);
        fake.failing_call = 0;
        if (!fake.failed) {
            assert_ok(status);
            return;
        }
        if (strcmp(fake.failed, "nvrtcDestroyProgram") != 0)
            assert_refused(status, SGB_ERR_CUDA, "failed with");
        assert_true(fake_context == 0 && fake_capture_mode == 0);
    }
}

TEST(a_failed_driver_call_is_reported_and_the_next_call_works) {
    walk_all(90, 0, 10, fail_each_call);
    walk_all(86, SGB_ENGINE_ON_DEMAND, 10, fail_each_call);
}

// The launches of a plan that is moved must be those of a direct call.
static void move(const Table *table, const Row *row, Case *c) {
    static FakeLaunch direct[FAKE_LAUNCHES_KEPT];
    const SgbDescriptor *type = c->operation->descriptor;
    (void)table;
    if (!planned(row, c))
        return;
    for (uint64_t shift = 0; shift <= 8; shift += 8) {
        uint64_t firsts[SGB_MOST_REGIONS];
        for (int i = 0; i < c->count; i++)
            firsts[i] = (((uint64_t)i + 20) << 44) + c->buffers[i].start + shift;
        Descriptor other = case_at(c, firsts);
        fake.launch_count = 0;
        const int32_t status = sgb_operation_run(c->operation, engine, &other, &ROOMY);
        const int launches = fake.launch_count;
        memcpy(direct, fake.launches, sizeof direct);
        fake.launch_count = 0;
        assert_int_equal(sgb_plan_run_on(c->plan, &other, &ROOMY), status);
        assert_int_equal(fake.launch_count, launches);
        for (int i = 0; i < sgb_min(launches, FAKE_LAUNCHES_KEPT); i++) {
            assert_string_equal(fake.launches[i].kernel, direct[i].kernel);
            assert_memory_equal(fake.launches[i].config.grid, direct[i].config.grid,
                                sizeof direct[i].config.grid);
        }
        size_t at = sizeof(uint64_t);
        while (sgb_word_at(type->addresses, at))
            at += sizeof(uint64_t);
        ((unsigned char *)&other)[at] ^= 1;
        assert_refused(sgb_plan_run_on(c->plan, &other, &ROOMY), SGB_ERR_INVALID_ARG,
                       "only addresses may differ");
    }
}

TEST(every_plan_runs_on_other_addresses) {
    walk_all(90, 0, 40, move);
}

static void force_each(const Table *table, const Row *row, Case *c) {
    SgbVariantName variant;
    if (row->use != EACH_VARIANT || !case_force(c, "quickest"))
        return;
    assert_refused(case_enqueue(c, &ROOMY), SGB_ERR_INVALID_ARG, "\"quickest\"");
    for (int i = 0; (variant = table->op->kernels->variant(i)).name; i++) {
        case_force(c, variant.name);
        if (!planned(row, c) || (variant.tier != SGB_ANY_TIER && variant.tier != c->info.tier))
            continue;
        for (int j = 0; j < table->kernel_count; j++) {
            const SgbKernelInfo *kernel = &table->kernels[j].info;
            if (*kernel->variant && strcmp(kernel->name, c->info.kernel) == 0)
                assert_string_equal(kernel->variant, variant.name);
        }
    }
}

TEST(a_forced_variant_is_used_or_refused) {
    walk_all(90, 0, 20, force_each);
}

static void compile_what_runs(const Table *table, const Row *row, Case *c) {
    const int before = fake.compilations;
    (void)table;
    if (!planned(row, c))
        return;
    assert_int_equal(fake.compilations, before);
    assert_ok(sgb_plan_run(c->plan, &ROOMY));
    assert_in_range(fake.compilations - before, 0, c->info.launches);
    assert_int_equal(fake.compilations, engine_info(engine).kernels);
    const int slow_calls = fake.slow_calls;
    assert_ok(case_enqueue(c, &ROOMY));
    assert_int_equal(fake.slow_calls - slow_calls, c->operation->waits && c->info.launches);
}

TEST(on_demand_a_call_compiles_only_its_own_kernels_and_only_once) {
    walk_all(90, SGB_ENGINE_ON_DEMAND, 20, compile_what_runs);
    walk_all(90, SGB_ENGINE_ON_DEMAND | SGB_ENGINE_SPECIALIZED, 20, compile_what_runs);
}

// The sanitisers watch for overflow.
TEST(any_descriptor_is_refused_or_planned_within_limits) {
    uint64_t random = test_seed();
    int planned_count = 0;
    for (int i = 0; i < 100000; i++) {
        const uint64_t bytes[] = {random_bits(&random), random_bits(&random), random_bits(&random)};
        const Verdict verdict = examine_mutation((const uint8_t *)bytes, 10 + (size_t)i % 12);
        if (verdict.broken)
            fail_msg("input %d: %s", i, verdict.broken);
        planned_count += verdict.status == SGB_OK;
    }
    assert_true(planned_count > 5000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_op_is_in_its_place_and_has_a_digest_and_a_suite),
        cmocka_unit_test(the_compared_cases_reach_every_operation_and_kernel),
        cmocka_unit_test(a_plan_tells_what_runs),
        cmocka_unit_test(a_failed_driver_call_is_reported_and_the_next_call_works),
        cmocka_unit_test(every_plan_runs_on_other_addresses),
        cmocka_unit_test(a_forced_variant_is_used_or_refused),
        cmocka_unit_test(on_demand_a_call_compiles_only_its_own_kernels_and_only_once),
        cmocka_unit_test(any_descriptor_is_refused_or_planned_within_limits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
