// Threads and processes, on the recording driver and the CPU engine. CI also runs this under ThreadSanitizer.
#include <locale.h>
#include <stdio.h>
#include <unistd.h>

#include "base/parallel.h"
#include "runtime/loading.h"
#include "runtime/plan.h"
#include "support/fake_cuda.h"

enum { THREADS = 8 };

static SgbEngine *engine;
static Folder folder;
static atomic_int faults;

static void *call_often(void *index) {
    const int me = *(int *)index;
    const SgbGemm hungry = fake_gemm(65536, 128, 128, SGB_BF16), bad = fake_gemm(-me - 1, 1, 1, SGB_F32);
    char mine[32];
    snprintf(mine, sizeof mine, "m is %d,", -me - 1);
    fake_context = me % 2 ? 0x100 + (CuHandle)me : 0;
    faults += !engine->on_demand && sgb_engine_load(engine, SGB_FAMILY_DENSE) != SGB_OK;
    for (int i = 0; i < 300; i++) {
        faults += sgb_backward_dw_tc(engine, &hungry) != SGB_OK;
        faults += sgb_forward(engine, &bad) != SGB_ERR_INVALID_ARG || !strstr(sgb_last_error(), mine);
        faults += engine_info(engine).families != (engine->on_demand ? 0 : SGB_FAMILY_DENSE);
    }
    faults += fake_context != (me % 2 ? 0x100 + (CuHandle)me : 0);
    return NULL;
}

static void share_an_engine(uint32_t flags) {
    fake_reset(90);
    assert_ok(fake_engine((SgbEngineOptions){.families = SGB_FAMILY_NONE, .flags = flags}, &engine));
    run_threads(THREADS, call_often);
    assert_int_equal(faults, 0);
    assert_int_equal(fake.compilations, engine_info(engine).kernels);
    // Nothing may come between a GEMM that wrote the scratch and the sum that reads it.
    assert_int_equal(fake.launch_count, 2 * 300 * THREADS);
    assert_int_equal(fake.interrupted_pairs, 0);
    sgb_engine_destroy(engine);
    assert_fake_is_clean();
}

TEST(threads_share_one_engine_and_its_scratch) {
    share_an_engine(0);
    share_an_engine(SGB_ENGINE_ON_DEMAND);
}

// Half of the threads work ahead on the kernels that the other half need.
static void *call_or_work_ahead(void *index) {
    for (int i = 0; i < 12; i++) {
        const SgbGemm gemm = fake_gemm(1 << i, 4096, 4096, i % 2 ? SGB_F32 : SGB_BF16);
        SgbProduct product = {.size = sizeof product};
        SgbPlan *plan = NULL;
        SgbRehearsal seen = {0};
        faults +=
            sgb_layer_product(SGB_FORWARD, i % 2 ? SGB_TIER_SCALAR : SGB_TIER_TENSOR, &gemm, &product) ||
            sgb_product_plan(engine, &product, &plan) || sgb_plan_rehearse(plan, &plan->choice, &seen);
        for (int k = 0; *(int *)index % 2 && k < seen.count; k++)
            sgb_compile_ahead(engine, seen.kernels[k]);
        faults += *(int *)index % 2 == 0 && sgb_plan_run(plan, NULL) != SGB_OK;
        sgb_plan_destroy(plan);
    }
    return NULL;
}

static void take_a_while(void) {
    usleep(2000);
}

TEST(a_kernel_that_is_compiled_ahead_is_compiled_once_and_loaded_by_its_call) {
    fake_reset(90);
    fake.on_compile = take_a_while;
    assert_ok(fake_engine((SgbEngineOptions){.flags = SGB_ENGINE_ON_DEMAND}, &engine));
    const int slow_calls = fake.slow_calls;
    call_or_work_ahead(&(int){1});
    const int ahead = fake.compilations;
    assert_true(ahead > 3 && fake.modules == 0 && fake.slow_calls == slow_calls);
    call_or_work_ahead(&(int){0});
    assert_true(fake.compilations == ahead && fake.modules == ahead);
    sgb_engine_destroy(engine);

    assert_ok(fake_engine((SgbEngineOptions){.flags = SGB_ENGINE_ON_DEMAND}, &engine));
    run_threads(THREADS, call_or_work_ahead);
    assert_true(faults == 0 && fake.compilations == 2 * ahead);
    sgb_engine_destroy(engine);
    assert_fake_is_clean();
}

static void *create_often(void *index) {
    for (int i = 0; i < 3; i++) {
        SgbEngine *own = NULL;
        const SgbGemm gemm = fake_gemm(5, 6, 7, SGB_F16);
        faults += fake_engine(
                      (SgbEngineOptions){.device = *(int *)index % 2, .cache_dir = folder.text, .threads = 2},
                      &own) != SGB_OK;
        faults += sgb_forward_tc(own, &gemm) != SGB_OK;
        sgb_engine_destroy(own);
    }
    return NULL;
}

TEST(engines_share_a_process_and_a_cache) {
    fake_reset(89);
    folder = make_folder();
    run_threads(THREADS, create_often);
    assert_int_equal(faults, 0);
    assert_fake_is_clean();
    remove_folder(&folder);
}

static void *multiply_on_the_cpu(void *index) {
    const Gemm gemm = gemm_of_kind(*(int *)index, 130, 140, 300, 0);
    Case staged = stage_gemm(&gemm, engine, engine);
    faults += !case_passes(&staged, NULL, "among threads");
    case_free(&staged);
    return NULL;
}

TEST(threads_share_a_cpu_engine) {
    engine = make_engine(SGB_DEVICE_CPU, NULL, 3);
    run_threads(THREADS, multiply_on_the_cpu);
    assert_int_equal(faults, 0);
    sgb_engine_destroy(engine);
}

static locale_t other_locale;

static void upset_the_locale(void) {
    uselocale(other_locale);
}

enum { POOL = 6, TASKS = 2000 };

typedef struct {
    void (*member)(void *);
    void *argument;
} Call;

static void *run_member(void *call) {
    ((Call *)call)->member(((Call *)call)->argument);
    return NULL;
}

static int pool_calls;

static void pool(void (*member)(void *), void *argument, unsigned threads, unsigned flags) {
    pthread_t others[POOL];
    Call call = {member, argument};
    pool_calls += !threads && !flags;
    for (int i = 0; i < POOL; i++)
        assert_int_equal(pthread_create(&others[i], NULL, run_member, &call), 0);
    member(argument);
    for (int i = 0; i < POOL; i++)
        pthread_join(others[i], NULL);
}

static void add_task(void *totals, int64_t task, int worker) {
    ((int64_t *)totals)[worker] += task + 1;
    sched_yield();
}

TEST(a_larger_pool_lends_only_the_workers_that_were_asked_for) {
    int64_t totals[POOL + 1] = {0};
    sgb_pool = pool;
    sgb_parallel_for(TASKS, 3, add_task, totals);
    sgb_pool = NULL;
    assert_int_equal(pool_calls, 1);
    assert_int_equal(totals[0] + totals[1] + totals[2], TASKS * (TASKS + 1) / 2);
}

TEST(the_threads_locale_is_left_as_it_was_found) {
    other_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    fake_reset(80);
    fake.on_compile = upset_the_locale;
    assert_ok(fake_engine((SgbEngineOptions){.threads = 1}, &engine));
    assert_true(other_locale && uselocale((locale_t)0) == LC_GLOBAL_LOCALE);
    sgb_engine_destroy(engine);
    freelocale(other_locale);
}

static int create_in_child(void *argument) {
    (void)argument;
    return fake_engine((SgbEngineOptions){.threads = 1}, &engine);
}

static int use_in_child(void *argument) {
    const SgbGemm gemm = fake_gemm(5, 6, 7, SGB_F32);
    const long calls = fake.calls;
    const bool refused = sgb_forward(engine, &gemm) == SGB_ERR_CUDA && strstr(sgb_last_error(), "forked");
    sgb_engine_destroy(engine);
    const bool untouched = create_in_child(argument) == SGB_ERR_CUDA && fake.calls == calls;
    return !(refused && untouched && sgb_engine_create(SGB_DEVICE_CPU, &engine) == SGB_OK);
}

// This must be the first test: it needs a process that has not used the driver.
TEST(a_fork_works_before_use_and_is_an_error_after) {
    fake_reset(90);
    assert_int_equal(child_status(start_child(create_in_child, NULL)), SGB_OK);
    assert_ok(create_in_child(NULL));
    assert_int_equal(child_status(start_child(use_in_child, NULL)), 0);
    sgb_engine_destroy(engine);
    assert_fake_is_clean();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fork_works_before_use_and_is_an_error_after),
        cmocka_unit_test(threads_share_one_engine_and_its_scratch),
        cmocka_unit_test(a_kernel_that_is_compiled_ahead_is_compiled_once_and_loaded_by_its_call),
        cmocka_unit_test(engines_share_a_process_and_a_cache),
        cmocka_unit_test(threads_share_a_cpu_engine),
        cmocka_unit_test(a_larger_pool_lends_only_the_workers_that_were_asked_for),
        cmocka_unit_test(the_threads_locale_is_left_as_it_was_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
