// The engine against a recording driver.
#include <stdio.h>
#include <stdlib.h>

#include "support/fake_cuda.h"

static SgbEngine *engine;

static void start(int arch, SgbEngineOptions options) {
    fake_reset(arch);
    assert_ok(fake_engine(options, &engine));
}

static void stop(void) {
    sgb_engine_destroy(engine);
    assert_fake_is_clean();
}

static const FakeLaunch *last_launch(void) {
    return &fake.launches[(fake.launch_count - 1) % FAKE_LAUNCHES_KEPT];
}

// A dW whose segments want split-K.
static SgbProduct hungry_product(void) {
    SgbProduct product = {.size = sizeof product};
    const SgbGemm gemm = fake_gemm(65536, 128, 128, SGB_BF16);
    assert_ok(sgb_layer_product(SGB_BACKWARD_DW, SGB_TIER_TENSOR, &gemm, &product));
    return product;
}

// Where the GEMM's partial results went; 0 if it ran without.
static uint64_t workspace_used(const SgbLaunch *launch) {
    const SgbProduct product = hungry_product();
    SgbSumArgs args = {0};
    assert_ok(sgb_product(engine, &product, launch));
    if (strcmp(last_launch()->kernel, "sum_segments") == 0)
        memcpy(&args, last_launch()->args, sizeof args);
    return args.partials.base;
}

static SgbPlanInfo plan_info(const SgbProduct *product) {
    SgbPlanInfo info = {.size = sizeof info};
    SgbPlan *plan = NULL;
    assert_ok(sgb_product_plan(engine, product, &plan));
    assert_ok(sgb_plan_info(plan, &info));
    sgb_plan_destroy(plan);
    return info;
}

TEST(each_architecture_gets_its_own_code_and_guarantee) {
    static const struct {
        int arch, newest_nvrtc_arch;
        const char *option;
        int arithmetic, verified, pdl, fp8_arithmetic;
    } CASES[] = {{80, 121, "-arch=sm_80", SGB_ARITHMETIC_AMPERE, 1, 0, SGB_ARITHMETIC_AMPERE},
                 {86, 121, "-arch=sm_86", SGB_ARITHMETIC_AMPERE, 0, 0, SGB_ARITHMETIC_AMPERE},
                 {90, 121, "-arch=sm_90a", SGB_ARITHMETIC_HOPPER, 1, 1, SGB_ARITHMETIC_HOPPER},
                 {120, 121, "-arch=sm_120", SGB_ARITHMETIC_HOPPER, 0, 1, SGB_ARITHMETIC_BLACKWELL},
                 {100, 90, "-arch=compute_90", SGB_ARITHMETIC_HOPPER, 1, 1, SGB_ARITHMETIC_BLACKWELL},
                 {130, 89, "-arch=compute_89", SGB_ARITHMETIC_HOPPER, 0, 0, SGB_ARITHMETIC_BLACKWELL}};
    for (size_t i = 0; i < SGB_COUNT(CASES); i++) {
        fake_reset(CASES[i].arch);
        fake.newest_nvrtc_arch = CASES[i].newest_nvrtc_arch;
        assert_ok(fake_engine((SgbEngineOptions){0}, &engine));
        assert_string_equal(fake.arch_option, CASES[i].option);
        assert_int_equal(engine_info(engine).kernels, fake.modules);
        assert_int_equal(engine_info(engine).fp8_arithmetic, CASES[i].fp8_arithmetic);
        SgbProduct product = hungry_product();
        SgbPlanInfo info = plan_info(&product);
        assert_string_equal(info.architecture, strchr(CASES[i].option, '=') + 1);
        assert_true(info.arithmetic == CASES[i].arithmetic && info.verified == CASES[i].verified);
        assert_true(info.math_dtype == SGB_BF16 && info.accumulator_dtype == SGB_F32 && info.run_to_run &&
                    info.batch_invariant);
        assert_ok(sgb_product(engine, &product, NULL));
        assert_int_equal(fake.launch_count, info.launches);
        assert_string_equal(fake.launches[0].kernel, info.kernel);
        assert_int_equal(strstr(info.kernel, "wgmma") != NULL, CASES[i].arch == 90);
        assert_int_equal(last_launch()->pdl, CASES[i].pdl);
        product.tier = SGB_TIER_SCALAR;
        info = plan_info(&product);
        assert_true(info.arithmetic == SGB_ARITHMETIC_SCALAR && info.verified && info.math_dtype == SGB_F32);
        stop();
    }
}

TEST(old_and_absent_gpus_are_refused) {
    fake_reset(75);
    assert_refused(fake_engine((SgbEngineOptions){0}, &engine), SGB_ERR_UNSUPPORTED_ARCH, "sm_75");
    assert_null(engine);
    assert_fake_is_clean();
    fake_reset(90);
    assert_refused(fake_engine((SgbEngineOptions){.device = 2}, &engine), SGB_ERR_INVALID_ARG, "device is 2");
    assert_refused(fake_engine((SgbEngineOptions){.force = "quick"}, &engine), SGB_ERR_INVALID_ARG,
                   "\"quick\"");
    assert_int_equal(fake.compilations, 0);
    assert_fake_is_clean();
}

TEST(older_drivers_and_nvrtcs_get_only_what_they_know) {
    fake_reset(90);
    fake.driver_version = fake.nvrtc_version = 12020;
    assert_ok(fake_engine((SgbEngineOptions){0}, &engine));
    workspace_used(NULL);
    assert_false(last_launch()->pdl);
    stop();
}

TEST(pdl_is_turned_off_by_a_flag_or_the_environment) {
    static const struct {
        uint32_t flags;
        const char *variable;
        bool pdl;
    } CASES[] = {{0, "", true}, {0, "0", true}, {0, "1", false}, {SGB_ENGINE_NO_PDL, "0", false}};
    for (size_t i = 0; i < SGB_COUNT(CASES); i++) {
        setenv("SGB_NO_PDL", CASES[i].variable, 1);
        start(90, (SgbEngineOptions){.flags = CASES[i].flags});
        workspace_used(NULL);
        assert_true(fake.launches[0].pdl == CASES[i].pdl && last_launch()->pdl == CASES[i].pdl);
        stop();
    }
    unsetenv("SGB_NO_PDL");
}

TEST(a_default_stream_is_that_of_the_threads_green_context) {
    static const struct {
        int device;
        CuHandle current, stream, expected;
    } CASES[] = {{1, FAKE_GREEN_CONTEXT, SGB_STREAM_LEGACY, FAKE_GREEN_CONTEXT},
                 {1, FAKE_GREEN_CONTEXT, SGB_STREAM_PER_THREAD, FAKE_GREEN_CONTEXT},
                 {1, FAKE_GREEN_CONTEXT, 0x77, FAKE_PRIMARY_CONTEXT + 1},
                 {0, FAKE_GREEN_CONTEXT, SGB_STREAM_LEGACY, FAKE_PRIMARY_CONTEXT},
                 {1, 0xD0, SGB_STREAM_LEGACY, FAKE_PRIMARY_CONTEXT + 1}};
    for (size_t i = 0; i < SGB_COUNT(CASES); i++) {
        start(90, (SgbEngineOptions){.device = CASES[i].device, .stream = CASES[i].stream});
        fake_context = CASES[i].current;
        // The scratch serves one stream, which is the primary context's.
        assert_int_equal(workspace_used(NULL) == 0, CASES[i].expected == FAKE_GREEN_CONTEXT);
        assert_int_equal(last_launch()->context, CASES[i].expected);
        assert_int_equal(fake_context, CASES[i].current);
        fake_context = 0;
        stop();
    }
}

TEST(a_call_never_compiles_allocates_or_waits) {
    start(90, (SgbEngineOptions){0});
    const int slow_calls = fake.slow_calls, compilations = fake.compilations;
    for (int i = 0; i < 12; i++) {
        const SgbGemm gemm = fake_gemm(9001, 777 + i / 6 * 7, 1000, SGB_F16);
        const int before = fake.launch_count;
        assert_ok(layer_entry(i % 3, i / 3 % 2)(engine, &gemm));
        assert_true(fake.launch_count > before);
        assert_int_equal(last_launch()->config.stream, sgb_engine_stream(engine));
    }
    assert_true(fake.slow_calls == slow_calls && fake.compilations == compilations);
    stop();
}

TEST(the_scratch_serves_only_the_engines_stream_outside_capture) {
    start(90, (SgbEngineOptions){0});
    const uint64_t scratch = fake.last_allocation, own = UINT64_C(1) << 50, size = sizeof(SgbLaunch);
    assert_int_equal(workspace_used(NULL), scratch);
    assert_int_equal(workspace_used(&(SgbLaunch){size, sgb_engine_stream(engine), 0, 0}), scratch);
    assert_int_equal(workspace_used(&(SgbLaunch){size, 0, own, 1 << 30}), own);
    assert_int_equal(workspace_used(&(SgbLaunch){size, 0x77, 0, 0}), 0);
    assert_int_equal(last_launch()->config.stream, 0x77);
    assert_int_equal(workspace_used(&(SgbLaunch){size, 0x77, own, 1 << 30}), own);
    fake.capturing_stream = sgb_engine_stream(engine);
    assert_int_equal(workspace_used(NULL), 0);
    stop();
    for (int i = 0; i < 2; i++) {
        start(90, i ? (SgbEngineOptions){.scratch_bytes = SGB_NO_SCRATCH}
                    : (SgbEngineOptions){.stream = SGB_STREAM_PER_THREAD});
        assert_int_equal(fake.allocations, 0);
        assert_int_equal(workspace_used(NULL), 0);
        stop();
    }
}

TEST(the_callers_context_and_stream_stay_the_callers) {
    fake_context = 0xAA;
    start(90, (SgbEngineOptions){.context = 0xBB, .stream = 0xCC});
    assert_true(fake.contexts == 0 && fake.streams == 0 && engine_info(engine).device == 1);
    workspace_used(NULL);
    assert_int_equal(last_launch()->config.stream, 0xCC);
    stop();
    assert_int_equal(fake_context, 0xAA);
    fake_context = 0;
}

static void count_progress(void *user, const char *message, int32_t done, int32_t total) {
    int *seen = user;
    *seen += total > 0 && *message && done == *seen + 1;
}

TEST(a_family_must_be_loaded_and_is_loaded_once) {
    int progress = 0;
    const SgbGemm gemm = fake_gemm(8, 8, 8, SGB_F32);
    start(86, (SgbEngineOptions){.families = SGB_FAMILY_NONE, .log = count_progress, .log_user = &progress});
    assert_int_equal(fake.compilations, 0);
    assert_refused(sgb_forward(engine, &gemm), SGB_ERR_NOT_LOADED,
                   "sgb_engine_load(engine, SGB_FAMILY_DENSE)");
    assert_ok(sgb_engine_load(engine, SGB_FAMILY_DENSE));
    assert_ok(sgb_engine_load(engine, SGB_FAMILY_DENSE));
    assert_true(progress > 0 && progress == fake.compilations && progress == engine_info(engine).kernels);
    assert_ok(sgb_forward(engine, &gemm));
    stop();
}

static char heard[512];

static void listen(void *user, const char *message, int32_t done, int32_t total) {
    (void)user;
    snprintf(heard + strlen(heard), sizeof heard - strlen(heard), "%d/%d %s; ", done, total, message);
}

TEST(on_demand_the_log_hears_of_what_the_cache_lacks_even_during_a_capture) {
    const Folder folder = make_folder();
    SgbProduct product = hungry_product();
    product.force = "gemm_wgmma_64x64";
    for (int cached = 0; cached < 2; cached++) {
        *heard = '\0';
        start(90, (SgbEngineOptions){
                      .flags = SGB_ENGINE_ON_DEMAND, .cache_dir = folder.text, .log = listen, .threads = 1});
        assert_int_equal(engine_info(engine).kernels, 0);
        fake.capturing_stream = 0x77;
        assert_ok(
            sgb_product(engine, &product, &(SgbLaunch){sizeof(SgbLaunch), 0x77, UINT64_C(1) << 50, 1 << 30}));
        assert_string_equal(
            heard,
            cached ? "" : "0/2 gemm_wgmma_64x64, sum_segments; 1/2 gemm_wgmma_64x64; 2/2 sum_segments; ");
        assert_true(engine_info(engine).kernels == 2 && engine_info(engine).cached_kernels == 2 * cached);
        assert_int_equal(engine_info(engine).families, 0);
        assert_ok(sgb_engine_load(engine, SGB_FAMILY_DENSE));
        assert_int_equal(engine_info(engine).kernels, fake.modules);
        stop();
    }
    remove_folder(&folder);
}

TEST(several_plans_load_their_kernels_together_and_each_once) {
    SgbProduct product = hungry_product();
    SgbPlan *plans[2] = {NULL};
    *heard = '\0';
    start(90, (SgbEngineOptions){.flags = SGB_ENGINE_ON_DEMAND, .log = listen, .threads = 1});
    for (int i = 0; i < 2; i++) {
        assert_refused(sgb_plans_load((const SgbPlan *const *)plans, 2), SGB_ERR_INVALID_ARG,
                       i ? "plan 1 is NULL" : "plan 0 is NULL");
        product.force = i ? "gemm_wgmma_64x128" : "gemm_wgmma_64x64";
        assert_ok(sgb_product_plan(engine, &product, &plans[i]));
    }
    assert_ok(sgb_plans_load((const SgbPlan *const *)plans, 2));
    assert_non_null(strstr(heard, "0/3 gemm_wgmma_64x64, sum_segments, gemm_wgmma_64x128; "));
    for (int i = 0; i < 2; i++) {
        assert_ok(sgb_plan_run(plans[i], NULL));
        sgb_plan_destroy(plans[i]);
    }
    assert_int_equal(fake.compilations, 3);
    stop();
}

TEST(an_older_architecture_runs_as_ptx_with_this_gpus_arithmetic) {
    const SgbProduct product = hungry_product();
    start(90, (SgbEngineOptions){.architecture = "sm_86"});
    assert_string_equal(fake.arch_option, "-arch=compute_86");
    assert_int_equal(plan_info(&product).arithmetic, SGB_ARITHMETIC_HOPPER);
    assert_int_equal(engine_info(engine).fp8_arithmetic, SGB_ARITHMETIC_BLACKWELL);
    assert_ok(sgb_product(engine, &product, NULL));
    assert_true(strstr(fake.launches[0].kernel, "gemm_mma") && !fake.launches[0].pdl);
    assert_true(fake.launches[0].config.shared_bytes <= 99 * 1024);
    stop();
    assert_refused(fake_engine((SgbEngineOptions){.architecture = "sm_100"}, &engine), SGB_ERR_INVALID_ARG,
                   "the GPU is sm_90");
    assert_refused(fake_engine((SgbEngineOptions){.architecture = "sm_75"}, &engine),
                   SGB_ERR_UNSUPPORTED_ARCH, "sm_75");
    assert_fake_is_clean();
}

TEST(forcing_holds_for_the_engine_unless_a_call_overrides_it) {
    SgbProduct product = hungry_product();
    start(90, (SgbEngineOptions){.force = "mma"});
    SgbPlanInfo info = plan_info(&product);
    assert_non_null(strstr(info.kernel, "gemm_mma_"));
    product.force = "gemm_wgmma_128x256";
    info = plan_info(&product);
    assert_string_equal(info.kernel, "gemm_wgmma_128x256");
    product.force = "gemm_wgmma_64x16";
    assert_refused(sgb_product(engine, &product, NULL), SGB_ERR_UNCOVERED, "gemm_wgmma_64x16 is forced");
    assert_int_equal(fake.launch_count, 0);
    stop();
}

TEST(spare_variants_are_compiled_on_request_and_never_chosen) {
    SgbProduct product = hungry_product();
    product.force = "gemm_mma_128x128";
    start(90, (SgbEngineOptions){0});
    const int usual = engine_info(engine).kernels;
    assert_refused(sgb_product(engine, &product, NULL), SGB_ERR_UNCOVERED, "SGB_ENGINE_EVERY_VARIANT");
    stop();
    start(90, (SgbEngineOptions){.flags = SGB_ENGINE_EVERY_VARIANT, .scratch_bytes = SGB_NO_SCRATCH});
    assert_true(engine_info(engine).kernels > usual);
    assert_ok(sgb_product(engine, &product, NULL));
    const SgbGemm unaligned = fake_gemm(4097, 4097, 4097, SGB_BF16);
    assert_ok(sgb_forward_tc(engine, &unaligned));
    assert_string_equal(last_launch()->kernel, "gemm_mma_64x64_16bit_nn");
    stop();
}

// The kept kernel may have no code for an output off 16 bytes, or for an addend that is no longer the output.
TEST(a_kept_plan_chooses_again_for_addresses_that_need_another_kernel) {
    const SgbGemm g = fake_gemm(4096, 4096, 4096, SGB_BF16);
    const SgbDenseAddresses others[] = {{g.out + 4, g.a, g.b, g.out + 4},
                                        {g.out, g.a + 2, g.b, g.out},
                                        {g.out, g.a, g.b + 2, g.out},
                                        {g.out, g.a, g.b, 4 * g.out}};
    SgbProduct product = {sizeof product,
                          g.out,
                          g.a,
                          g.b,
                          g.out,
                          4096,
                          4096,
                          4096,
                          .dtype = SGB_BF16,
                          .tier = SGB_TIER_TENSOR,
                          .force = "gemm_wgmma_128x256"};
    SgbPlan *forced = NULL, *unforced = NULL;
    start(90, (SgbEngineOptions){.scratch_bytes = SGB_NO_SCRATCH});
    assert_ok(sgb_product_plan(engine, &product, &forced));
    product.force = NULL;
    assert_ok(sgb_product_plan(engine, &product, &unforced));
    for (size_t i = 0; i < SGB_COUNT(others); i++) {
        assert_refused(sgb_dense_plan_run(forced, &others[i], NULL), SGB_ERR_UNCOVERED, "is forced");
        assert_ok(sgb_dense_plan_run(unforced, &others[i], NULL));
    }
    assert_refused(sgb_dense_plan_run(unforced, &(SgbDenseAddresses){g.out, g.a, g.b, 0}, NULL),
                   SGB_ERR_INVALID_ARG, "made with an addend");
    sgb_plan_destroy(forced);
    sgb_plan_destroy(unforced);
    stop();
}

TEST(a_batch_too_long_for_one_grid_takes_several) {
    const SgbGemm g = fake_gemm(1, 17, 1, SGB_F32);
    const SgbProduct product = {
        sizeof product, g.out, g.a, g.b, .m = 1, .n = 1, .k = 17, .batch = INT64_C(5) << 30, .out_stride = 1};
    uint64_t covered = 0;
    start(80, (SgbEngineOptions){0});
    assert_ok(sgb_product(engine, &product, NULL));
    assert_int_equal(fake.launch_count, plan_info(&product).launches);
    for (int i = 0; i < fake.launch_count; i++) {
        SgbGemmArgs args;
        memcpy(&args, fake.launches[i].args, sizeof args);
        assert_true(args.epilogue.out.base == g.out + 4 * covered && args.a.base == g.a &&
                    !args.epilogue.c.base);
        covered += fake.launches[i].config.grid[0];
    }
    assert_int_equal(covered, product.batch);
    stop();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_architecture_gets_its_own_code_and_guarantee),
        cmocka_unit_test(old_and_absent_gpus_are_refused),
        cmocka_unit_test(older_drivers_and_nvrtcs_get_only_what_they_know),
        cmocka_unit_test(pdl_is_turned_off_by_a_flag_or_the_environment),
        cmocka_unit_test(a_default_stream_is_that_of_the_threads_green_context),
        cmocka_unit_test(a_call_never_compiles_allocates_or_waits),
        cmocka_unit_test(the_scratch_serves_only_the_engines_stream_outside_capture),
        cmocka_unit_test(the_callers_context_and_stream_stay_the_callers),
        cmocka_unit_test(a_family_must_be_loaded_and_is_loaded_once),
        cmocka_unit_test(on_demand_the_log_hears_of_what_the_cache_lacks_even_during_a_capture),
        cmocka_unit_test(several_plans_load_their_kernels_together_and_each_once),
        cmocka_unit_test(an_older_architecture_runs_as_ptx_with_this_gpus_arithmetic),
        cmocka_unit_test(forcing_holds_for_the_engine_unless_a_call_overrides_it),
        cmocka_unit_test(spare_variants_are_compiled_on_request_and_never_chosen),
        cmocka_unit_test(a_kept_plan_chooses_again_for_addresses_that_need_another_kernel),
        cmocka_unit_test(a_batch_too_long_for_one_grid_takes_several),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
