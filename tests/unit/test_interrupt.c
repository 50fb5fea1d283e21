// Ending long calls early, on the CPU engine and in the compiler.
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/interrupt.h"
#include "support/fake_cuda.h"

static pthread_t caller;
static int questions;

static bool stop_at_the_second(SgbWatch *watch) {
    (void)watch;
    assert_true(pthread_equal(pthread_self(), caller));
    return ++questions == 2;
}

static void start_watching(SgbWatch *watch) {
    caller = pthread_self();
    questions = 0;
    *watch = (SgbWatch){stop_at_the_second};
    sgb_watcher = (SgbWatcher){watch, true};
}

// A busy machine stretches the wall clock, but not this.
static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

// The second is a single block for each thread.
TEST(a_long_gemm_ends_soon) {
    static const int64_t SHAPES[][3] = {{8192, 8192, 8192}, {64, 1 << 22, 64}};
    for (size_t i = 0; i < 2 * SGB_COUNT(SHAPES); i++) {
        const int64_t m = SHAPES[i / 2][0], k = SHAPES[i / 2][1], n = SHAPES[i / 2][2];
        const SgbEngineOptions options = {sizeof options, SGB_DEVICE_CPU, .threads = 1 + (int)i % 2};
        SgbEngine *engine = NULL;
        SgbWatch watch;
        void *zeros = must_allocate((size_t)(m * k), 2), *out = must_allocate((size_t)(m * n), 2);
        const SgbGemm gemm = {(uintptr_t)out, (uintptr_t)zeros, (uintptr_t)zeros, 0, m, k, n, SGB_BF16};
        assert_ok(sgb_engine_create_with(&options, &engine));
        const double start = cpu_seconds();
        start_watching(&watch);
        const int32_t status = sgb_forward_tc(engine, &gemm);
        sgb_watcher = (SgbWatcher){0};
        assert_int_equal(status, SGB_ERR_INTERRUPTED);
        assert_true(questions == 2 && cpu_seconds() - start < 3);
        sgb_engine_destroy(engine);
        free(zeros);
        free(out);
    }
}

// Its one panel is a single task.
TEST(a_tall_qr_ends_before_its_last_column) {
    enum { ROWS = 1 << 21, COLUMNS = 32 };
    SgbEngine *engine = NULL;
    SgbWatch watch;
    float tau[COLUMNS] = {[COLUMNS - 1] = -1}, *zeros = must_allocate((size_t)ROWS * COLUMNS, sizeof *zeros);
    const SgbQrFactor factor = {sizeof factor,   (uintptr_t)zeros, (uintptr_t)tau, ROWS, COLUMNS, 1,
                                .dtype = SGB_F32};
    const SgbEngineOptions options = {sizeof options, SGB_DEVICE_CPU, .families = SGB_FAMILY_QR};
    assert_ok(sgb_engine_create_with(&options, &engine));
    start_watching(&watch);
    const int32_t status = sgb_qr_factor(engine, &factor, NULL);
    sgb_watcher = (SgbWatcher){0};
    assert_int_equal(status, SGB_ERR_INTERRUPTED);
    assert_true(tau[COLUMNS - 1] == -1);
    sgb_engine_destroy(engine);
    free(zeros);
}

static void dawdle(void) {
    usleep(50000);
}

TEST(an_interrupted_compilation_leaves_the_engine_usable) {
    SgbEngine *engine = NULL;
    SgbWatch watch;
    fake_reset(90);
    assert_ok(fake_engine((SgbEngineOptions){.families = SGB_FAMILY_NONE, .threads = 1}, &engine));
    fake.on_compile = dawdle;
    start_watching(&watch);
    const int32_t status = sgb_engine_load(engine, SGB_FAMILY_DENSE);
    sgb_watcher = (SgbWatcher){0};
    assert_int_equal(status, SGB_ERR_INTERRUPTED);
    const int before = fake.compilations;
    fake.on_compile = NULL;
    assert_ok(sgb_engine_load(engine, SGB_FAMILY_DENSE));
    assert_in_range(before, 1, engine_info(engine).kernels - 1);
    sgb_engine_destroy(engine);
    assert_fake_is_clean();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_gemm_ends_soon),
        cmocka_unit_test(a_tall_qr_ends_before_its_last_column),
        cmocka_unit_test(an_interrupted_compilation_leaves_the_engine_usable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
