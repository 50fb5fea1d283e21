// Every driver call, NVRTC call, allocation and thread start is made to fail in turn. Each failure gives
// a status and a message, leaks nothing, and leaves the process able to try again.
#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "support/fake_cuda.h"

static bool armed; // so that only the library's own allocations count

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap chooses these names
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
int __real_posix_memalign(void **memory, size_t alignment, size_t size);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument);

void *__wrap_malloc(size_t size) {
    return armed && fake_fails("malloc") ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return armed && fake_fails("calloc") ? NULL : __real_calloc(count, size);
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t size) {
    return armed && fake_fails("posix_memalign") ? ENOMEM : __real_posix_memalign(memory, alignment, size);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
    return armed && fake_fails("pthread_create") ? EAGAIN
                                                 : __real_pthread_create(thread, attributes, run, argument);
}
// NOLINTEND(bugprone-reserved-identifier)

static SgbEngineOptions options;
static SgbEngine *engine;

// Gives the number of calls that `action` makes. `harmless` lists those whose failure it may ride out.
static long fail_each_call(int32_t (*action)(void), void (*undo)(void), const char *harmless) {
    for (long call = 1;; call++) {
        sgb_set_error("%s", "");
        fake.failed = NULL;
        fake.failing_call = fake.calls + call;
        armed = true;
        int32_t status = action();
        armed = false;
        fake.failing_call = 0;
        const char *failed = fake.failed;
        if (status == SGB_OK && failed && !strstr(harmless, failed))
            fail_msg("a failure of %s went unreported", failed);
        if (status != SGB_OK) {
            assert_non_null(failed);
            assert_int_equal(status, strncmp(failed, "cu", 2) == 0 || strncmp(failed, "nvrtc", 5) == 0
                                         ? SGB_ERR_CUDA
                                         : SGB_ERR_NO_MEMORY);
            assert_true(strstr(sgb_last_error(), "failed with") ||
                        strstr(sgb_last_error(), "out of host memory"));
            assert_true(fake_context == 0 && fake_capture_mode == 0);
            assert_ok(action());
        }
        if (undo)
            undo();
        if (!failed)
            return call - 1;
    }
}

static int32_t create(void) {
    return fake_engine(options, &engine);
}

static void destroy(void) {
    sgb_engine_destroy(engine);
    assert_fake_is_clean();
}

TEST(creation_survives_each_fault) {
    fake_reset(90);
    options = (SgbEngineOptions){.threads = 1};
    assert_true(fail_each_call(create, destroy, "nvrtcDestroyProgram") > 500);
    fake_reset(86);
    options = (SgbEngineOptions){.threads = 3, .context = 0xBB, .flags = SGB_ENGINE_PTX};
    assert_true(fail_each_call(create, destroy, "nvrtcDestroyProgram pthread_create") > 300);
}

// An entry that cannot be read is compiled instead.
TEST(creation_from_a_cache_survives_each_fault) {
    const Folder folder = make_folder();
    fake_reset(80);
    options = (SgbEngineOptions){.threads = 1, .cache_dir = folder.text};
    assert_ok(create());
    destroy();
    assert_true(fail_each_call(create, destroy, "malloc") > 100);
    remove_folder(&folder);
}

static int32_t use_everything(void) {
    const SgbGemm gemm = fake_gemm(9001, 131, 77, SGB_BF16); // copies, tensor maps, segments and scratch
    SgbProduct product = {.size = sizeof product};
    SgbPlan *plan = NULL;
    uint64_t memory = 0;
    char byte = 0;
    SGB_TRY(sgb_backward_dw_tc(engine, &gemm));
    SGB_TRY(sgb_backward_db(engine, &gemm));
    SGB_TRY(sgb_layer_product(SGB_FORWARD, SGB_TIER_SCALAR, &gemm, &product));
    SGB_TRY(sgb_product_plan(engine, &product, &plan));
    const int32_t status = sgb_plan_run(plan, NULL);
    sgb_plan_destroy(plan);
    SGB_TRY(status);
    SGB_TRY(sgb_upload(engine, gemm.a, &byte, 1));
    SGB_TRY(sgb_download(engine, &byte, gemm.a, 1));
    SGB_TRY(sgb_engine_synchronize(engine));
    SGB_TRY(sgb_context_synchronize(engine));
    SGB_TRY(sgb_alloc(engine, 100, &memory));
    const int alive = fake.allocations;
    const int32_t freeing = sgb_free(engine, memory);
    if (fake.allocations == alive) // it failed before it reached the driver, and the memory is still ours
        must(sgb_free(engine, memory));
    return freeing;
}

TEST(calls_survive_each_fault) {
    fake_reset(90);
    options = (SgbEngineOptions){0};
    assert_ok(create());
    assert_true(fail_each_call(use_everything, NULL, "") > 40);
    uint64_t memory = 1;
    assert_refused(sgb_alloc(engine, UINT64_C(1) << 40, &memory), SGB_ERR_NO_MEMORY, "1099511627776 bytes");
    destroy();
}

static int32_t load(void) {
    return sgb_engine_load(engine, SGB_FAMILY_DENSE);
}

static void start_again(void) {
    destroy();
    assert_ok(create());
}

TEST(a_later_load_survives_each_fault) {
    fake_reset(86);
    options = (SgbEngineOptions){.threads = 1, .families = SGB_FAMILY_NONE};
    assert_ok(create());
    assert_true(fail_each_call(load, start_again, "nvrtcDestroyProgram") > 300);
    destroy();
}

static int32_t multiply_on_the_cpu(void) {
    enum { SIDE = 200 };
    static float ones[SIDE * SIDE];
    SgbEngine *cpu = NULL;
    uint64_t out = 0;
    for (int i = 0; i < SIDE * SIDE; i++)
        ones[i] = 1;
    SGB_TRY(sgb_engine_create_with(&(SgbEngineOptions){sizeof options, SGB_DEVICE_CPU, .threads = 3}, &cpu));
    int32_t status = sgb_alloc(cpu, sizeof ones, &out);
    if (status == SGB_OK) {
        memset(sgb_pointer(out), 0, sizeof ones);
        status = sgb_forward(
            cpu, &(SgbGemm){out, (uintptr_t)ones, (uintptr_t)ones, 0, SIDE, SIDE, SIDE, SGB_F32, 0});
        for (int i = 0; i < SIDE * SIDE; i++)
            assert_true(((float *)sgb_pointer(out))[i] == (status == SGB_OK ? SIDE : 0));
    }
    must(sgb_free(cpu, out));
    sgb_engine_destroy(cpu);
    return status;
}

TEST(the_cpu_engine_survives_each_fault) {
    fake_reset(90);
    assert_true(fail_each_call(multiply_on_the_cpu, NULL, "pthread_create") >= 6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(creation_survives_each_fault),
        cmocka_unit_test(creation_from_a_cache_survives_each_fault),
        cmocka_unit_test(calls_survive_each_fault),
        cmocka_unit_test(a_later_load_survives_each_fault),
        cmocka_unit_test(the_cpu_engine_survives_each_fault),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
