// How the operations besides the dense ones are loaded, planned and launched, on a recording driver.
#include "support/fake_cuda.h"
#include "support/operations.h"

static const uint64_t MEMORY = UINT64_C(1) << 50, WORKSPACE = UINT64_C(1) << 56;
static SgbEngine *engine;

static void start(int arch) {
    fake_reset(arch);
    assert_ok(fake_engine((SgbEngineOptions){.families = SGB_FAMILY_NONE, .scratch_bytes = SGB_NO_SCRATCH},
                          &engine));
}

static int stop(void **state) {
    (void)state;
    sgb_engine_destroy(engine);
    assert_fake_is_clean();
    return 0;
}

static Call loaded_call(Operation operation) {
    const Call call = valid_call(operation, MEMORY);
    assert_ok(sgb_engine_load(engine, call.family));
    return call;
}

static SgbPlanInfo planned(const Call *call) {
    SgbPlanInfo info = {.size = sizeof info};
    SgbPlan *plan = NULL;
    assert_ok(call->plan(engine, &call->d, &plan));
    assert_ok(sgb_plan_info(plan, &info));
    sgb_plan_destroy(plan);
    return info;
}

static int32_t run_with(const Call *call, uint64_t bytes) {
    return run_call(engine, call, &(SgbLaunch){sizeof(SgbLaunch), 0, WORKSPACE + 1, bytes});
}

TEST(a_family_is_asked_for_and_its_plans_tell_what_runs) {
    start(90);
    for (int i = 0; i < OPERATIONS; i++) {
        const Call call = valid_call((Operation)i, MEMORY);
        if (i == FROM_HOST) // this driver would really copy
            continue;
        if (!(engine_info(engine).families & call.family))
            assert_refused(run_with(&call, 0), SGB_ERR_NOT_LOADED, "sgb_engine_load(engine, SGB_FAMILY_");
        assert_ok(sgb_engine_load(engine, call.family));
        const SgbPlanInfo info = planned(&call);
        bool named = false;
        fake.launch_count = 0;
        assert_ok(run_with(&call, info.workspace_bytes));
        assert_int_equal(fake.launch_count, info.launches);
        for (int launch = 0; launch < fake.launch_count; launch++)
            named = named || strcmp(fake.launches[launch].kernel, info.kernel) == 0;
        assert_true(named && info.run_to_run && info.batch_invariant);
    }
    assert_true(engine_info(engine).families & SGB_FAMILY_DENSE); // which the quantised products need
}

TEST(too_small_a_workspace_is_refused_with_the_size_needed) {
    start(80);
    const Call attention = loaded_call(ATTENTION_BACKWARD), host = loaded_call(FROM_HOST);
    assert_refused(run_with(&attention, 100), SGB_ERR_INVALID_ARG,
                   "has 100 bytes, but this sgb_attention_backward needs 2303");
    assert_refused(run_with(&host, 510), SGB_ERR_INVALID_ARG, "needs 511");
    fake.capturing_stream = sgb_engine_stream(engine);
    assert_refused(run_with(&host, 4096), SGB_ERR_INVALID_ARG, "being captured");
    fake.capturing_stream = 0;
    assert_int_equal(fake.launch_count, 0);
}

TEST(workspace_is_used_where_it_pays_and_is_bounded_for_staging) {
    start(90);
    Call product = loaded_call(QUANTIZED_PRODUCT), host = loaded_call(FROM_HOST),
         bits = loaded_call(BINARY_PRODUCT);
    SgbQuantized weights = {MEMORY, 2 * MEMORY, .rows = 14336, .columns = 4096, .format = SGB_FORMAT_FP8};
    assert_ok(sgb_quantized_sizes(&weights));
    product.d.quantized = (SgbQuantizedProduct){
        sizeof(SgbQuantizedProduct), weights, 3 * MEMORY, 4 * MEMORY, .m = 16, .dtype = SGB_F16};
    assert_int_equal(planned(&product).workspace_bytes, 0);
    product.d.quantized.m = 2048;
    assert_non_null(strstr(planned(&product).kernel, "gemm_wgmma"));
    assert_ok(run_with(&product, 0));
    assert_non_null(strstr(fake.launches[0].kernel, "quantized_wgmma"));

    host.d.host = (SgbHostQuantization){sizeof(SgbHostQuantization),
                                        weights,
                                        sgb_pointer(3 * MEMORY),
                                        2 * weights.codes_bytes,
                                        14336,
                                        4096,
                                        SGB_BF16};
    assert_in_range(planned(&host).workspace_bytes, 1 << 20, 32 << 20);

    bits.d.binary =
        (SgbBinaryProduct){sizeof(SgbBinaryProduct), MEMORY, 2 * MEMORY, 3 * MEMORY, .m = 8, 8, 1 << 22};
    assert_int_equal(planned(&bits).launches, 2); // the reduction is split
}

TEST(a_failed_driver_call_is_reported_and_the_next_call_works) {
    start(86);
    for (int i = 0; i < OPERATIONS; i++) {
        const Call call = loaded_call((Operation)i);
        for (long failing = 1; i != FROM_HOST; failing++) { // this driver would really copy
            fake.failed = NULL;
            fake.failing_call = fake.calls + failing;
            const int32_t status = run_with(&call, 1 << 20);
            fake.failing_call = 0;
            assert_refused(status, fake.failed ? SGB_ERR_CUDA : SGB_OK, fake.failed ? fake.failed : "");
            if (!fake.failed)
                break;
        }
    }
}

// The sanitisers watch for overflow, and the driver checks each launch.
TEST(any_sizes_are_refused_or_planned_within_limits) {
    uint64_t random = test_seed();
    start(90);
    for (int i = 0; i < 60000; i++) {
        Call call = loaded_call((Operation)(i % OPERATIONS));
        const bool forces = i % OPERATIONS == QUANTIZED_PRODUCT || i % OPERATIONS == BINARY_PRODUCT ||
                            i % OPERATIONS == QR_FACTOR || i % OPERATIONS >= ROWS;
        for (int changes = 0; changes < 1 + i / OPERATIONS % 3; changes++) {
            const int bits = (int)random_between(&random, 0, 63);
            const uint64_t word = (UINT64_C(1) << bits) - (uint64_t)random_between(&random, 0, 2);
            memcpy((char *)&call.d + 8 * random_between(&random, 1, (int64_t)call.d.size / 8 - 1 - forces),
                   &word, sizeof word);
        }
        SgbPlan *plan = NULL;
        if (call.plan(engine, &call.d, &plan) != SGB_OK)
            assert_true(!plan && *sgb_last_error());
        else if (i % OPERATIONS != FROM_HOST && planned(&call).launches < 100)
            assert_int_not_equal(run_with(&call, planned(&call).workspace_bytes), SGB_ERR_CUDA);
        sgb_plan_destroy(plan);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_family_is_asked_for_and_its_plans_tell_what_runs, stop),
        cmocka_unit_test_teardown(too_small_a_workspace_is_refused_with_the_size_needed, stop),
        cmocka_unit_test_teardown(workspace_is_used_where_it_pays_and_is_bounded_for_staging, stop),
        cmocka_unit_test_teardown(a_failed_driver_call_is_reported_and_the_next_call_works, stop),
        cmocka_unit_test_teardown(any_sizes_are_refused_or_planned_within_limits, stop)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
