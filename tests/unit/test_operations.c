// What particular operations ask for and promise, on a recording driver.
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
    assert_ok(sgb_engine_load(engine, call.operation->family));
    return call;
}

static SgbPlanInfo planned(const Call *call) {
    SgbPlanInfo info = {.size = sizeof info};
    SgbPlan *plan = NULL;
    assert_ok(sgb_operation_plan(call->operation, engine, &call->d, &plan));
    assert_ok(sgb_plan_info(plan, &info));
    sgb_plan_destroy(plan);
    return info;
}

static int32_t run_with(const Call *call, uint64_t bytes) {
    return run_call(engine, call, &(SgbLaunch){sizeof(SgbLaunch), 0, WORKSPACE + 1, bytes});
}

TEST(an_op_must_be_loaded_and_brings_those_that_it_needs) {
    start(90);
    for (int i = 0; i < OPERATIONS; i++) {
        const Call call = valid_call((Operation)i, MEMORY);
        if (!(engine_info(engine).families & call.operation->family))
            assert_refused(run_with(&call, 0), SGB_ERR_NOT_LOADED, "sgb_engine_load(engine, SGB_FAMILY_");
        assert_ok(sgb_engine_load(engine, call.operation->family));
        assert_ok(run_with(&call, 1 << 20));
    }
    assert_true(engine_info(engine).families & SGB_FAMILY_DENSE); // which the quantised GEMM needs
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

TEST(the_guarantee_is_the_operations_own) {
    start(80);
    Call call = loaded_call(QUANTIZE);
    SgbQuantized *weights = &call.d.quantization.weights;
    for (weights->format = SGB_FORMAT_FP8; weights->format <= SGB_FORMAT_FP4; weights->format++) {
        assert_ok(sgb_quantized_sizes(weights));
        assert_int_equal(planned(&call).batch_invariant, weights->format != SGB_FORMAT_FP8_TENSOR);
    }
    call = loaded_call(BINARY_PRODUCT);
    assert_true(planned(&call).accumulator_dtype == SGB_I32 &&
                planned(&call).arithmetic == SGB_ARITHMETIC_SCALAR);
    call = loaded_call(QR_FACTOR);
    call.d.factor.dtype = SGB_F64;
    assert_int_equal(planned(&call).math_dtype, SGB_F64);
    call = loaded_call(ATTENTION);
    assert_true(planned(&call).math_dtype == SGB_BF16 && planned(&call).arithmetic == SGB_ARITHMETIC_AMPERE);
}

static void assert_runs(Operation operation, const char *kernel) {
    const Call call = loaded_call(operation);
    const SgbPlanInfo info = planned(&call);
    if (strncmp(info.kernel, kernel, strlen(kernel)) != 0)
        fail_msg("sgb_%s runs %s, not %s", call.operation->name, info.kernel, kernel);
}

static void start_forced(const char *force) {
    sgb_engine_destroy(engine);
    assert_ok(fake_engine((SgbEngineOptions){.families = SGB_FAMILY_NONE, .force = force}, &engine));
}

TEST(the_engines_force_reaches_every_op_wherever_it_covers_the_call) {
    start(90);
    start_forced("tree_folds");
    assert_runs(ROWS, "rows_fold_any");
    start_forced("online_mma_128");
    assert_runs(ATTENTION, "attention_forward_mma_128");
    start_forced("qr_factor_tall");
    assert_runs(QR_FACTOR, "qr_factor_tall");
    start_forced("binary_mma_64x64");
    assert_runs(BINARY_PRODUCT, "binary_mma_64x64");
    start_forced("wgmma");
    assert_runs(QUANTIZED_PRODUCT, "quantized_wgmma");
    assert_runs(ATTENTION, "attention_");
    assert_runs(BINARY_PRODUCT, "binary_mma"); // its rows are not whole words
    Call call = loaded_call(BINARY_PRODUCT);
    call.d.binary.force = "wgmma";
    assert_refused(run_with(&call, 0), SGB_ERR_UNCOVERED, "wgmma is forced");
}

// A program that was built before `force` was added passes a shorter struct, with anything after it.
TEST(a_released_descriptor_without_force_is_taken) {
    static const Operation GROWN[] = {ROWS, ATTENTION, QR_FACTOR, GROUPED_PRODUCT};
    start(86);
    for (size_t i = 0; i < SGB_COUNT(GROWN); i++) {
        Call call = loaded_call(GROWN[i]);
        call.d.size = call.operation->descriptor->force_at;
        memset((char *)&call.d + call.d.size, 0xFF, sizeof(uint64_t));
        assert_ok(run_with(&call, 1 << 20));
    }
}

TEST(a_call_has_a_bounded_number_of_regions) {
    SgbOutline outline = {0};
    start(80);
    for (int i = 0; i < SGB_MOST_REGIONS; i++)
        assert_ok(sgb_reads(&outline, sgb_optional_vector("x", MEMORY, 4, 1)));
    assert_refused(sgb_reads(&outline, sgb_optional_vector("y", MEMORY, 4, 1)), SGB_ERR_PANIC,
                   "y is one more");
    assert_int_equal(outline.count, SGB_MOST_REGIONS);
}

// TMA faults where a box lacks rows and the map's base is not mapped.
TEST(a_ragged_map_starts_at_its_matrix) {
    start(90);
    Call call = loaded_call(GROUPED_PRODUCT);
    SgbGroupedProduct *d = &call.d.grouped;
    d->dtype = d->out_dtype = SGB_BF16;
    d->tier = SGB_TIER_TENSOR;
    d->m = d->k = d->n = 64;
    for (int i = 0; i < 2; i++) {
        d->operation = i ? SGB_BACKWARD_DW : SGB_FORWARD;
        assert_ok(run_with(&call, 0));
        SgbTmaGemmArgs args;
        assert_non_null(strstr(fake.launches[i].kernel, "grouped_wgmma"));
        memcpy(&args, fake.launches[i].args, sizeof args);
        assert_int_equal(args.a_maps.tile.opaque[0], i ? d->b : d->a);
        assert_int_equal(args.b_maps.tile.opaque[0], i ? d->a : d->b);
        assert_int_equal(args.out_map.opaque[0], d->out);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(an_op_must_be_loaded_and_brings_those_that_it_needs, stop),
        cmocka_unit_test_teardown(too_small_a_workspace_is_refused_with_the_size_needed, stop),
        cmocka_unit_test_teardown(workspace_is_used_where_it_pays_and_is_bounded_for_staging, stop),
        cmocka_unit_test_teardown(the_guarantee_is_the_operations_own, stop),
        cmocka_unit_test_teardown(the_engines_force_reaches_every_op_wherever_it_covers_the_call, stop),
        cmocka_unit_test_teardown(a_released_descriptor_without_force_is_taken, stop),
        cmocka_unit_test_teardown(a_ragged_map_starts_at_its_matrix, stop),
        cmocka_unit_test_teardown(a_call_has_a_bounded_number_of_regions, stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
