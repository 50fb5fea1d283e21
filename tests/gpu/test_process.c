// Forks, captures and many engines, on a real driver.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/subject.h"

static int child_of_unused_parent;

static int create_and_multiply(void *argument) {
    (void)argument;
    SgbEngine *engine = NULL;
    if (sgb_engine_create(0, &engine) != SGB_OK)
        return strstr(sgb_last_error(), "forked") ? 2 : 1;
    const Gemm gemm = gemm_of_kind(0, 20, 30, 40, 0);
    Case staged = stage_gemm(&gemm, engine, make_engine(SGB_DEVICE_CPU, NULL, 1));
    return !case_passes(&staged, NULL, "in a child");
}

TEST(a_fork_works_before_use_and_is_an_error_after) {
    assert_int_equal(child_of_unused_parent, 0);
    assert_int_equal(child_status(start_child(create_and_multiply, NULL)), 2);
}

static SgbEngine *newcomer;

static void *create(void *index) {
    (void)index;
    newcomer = make_engine(0, NULL, 0);
    return NULL;
}

TEST(creating_an_engine_does_not_break_another_threads_capture) {
    const Gemm gemm = gemm_of_kind(3, 200, 304, 400, 0);
    Case staged = stage_gemm(&gemm, subject.engine, subject.reference);
    const CuHandle stream = sgb_engine_stream(subject.engine);
    graph_begin(stream);
    assert_ok(case_enqueue(&staged, NULL));
    run_threads(1, create);
    assert_ok(case_enqueue(&staged, NULL));
    const CuHandle graph = graph_end(stream);
    CUDA(cuGraphLaunch, graph, stream);
    assert_true(case_matches(&staged, "a capture around a creation"));
    CUDA(cuGraphExecDestroy, graph);
    case_free(&staged);
    sgb_engine_destroy(newcomer);
}

TEST(a_kernel_that_is_new_during_a_capture_is_compiled_and_captured) {
    const Gemm gemm = gemm_of_dw(3, 9001, 131, 77);
    SgbEngine *engine = NULL;
    assert_ok(sgb_engine_create_with(
        &(SgbEngineOptions){sizeof(SgbEngineOptions), .cache_dir = "", .flags = SGB_ENGINE_ON_DEMAND},
        &engine));
    Case staged = stage_gemm(&gemm, engine, subject.reference);
    const CuHandle stream = sgb_engine_stream(engine);
    assert_ok(case_plan(&staged));
    assert_int_equal(engine_info(engine).kernels, 0);
    graph_begin(stream);
    assert_ok(case_enqueue(&staged, &staged.launch));
    const CuHandle graph = graph_end(stream);
    CUDA(cuGraphLaunch, graph, stream);
    assert_true(case_matches(&staged, "compiled during a capture"));
    assert_in_range(engine_info(engine).kernels, 1, 3);
    CUDA(cuGraphExecDestroy, graph);
    case_free(&staged);
    sgb_engine_destroy(engine);
}

static int64_t resident_bytes(void) {
    char line[256] = "", *rest = NULL;
    FILE *file = fopen("/proc/self/statm", "r");
    assert_true(file && fgets(line, sizeof line, file));
    fclose(file);
    assert_true(strtoll(line, &rest, 10) > 0);
    return strtoll(rest, NULL, 10) * sysconf(_SC_PAGESIZE);
}

// One engine holds some 40 MB of device memory and a few MB here, so any real leak would show.
TEST(two_hundred_engines_leave_memory_flat) {
    const Gemm gemm = gemm_of_dw(3, 9001, 64, 64);
    size_t available[2] = {0}, total = 0;
    int64_t resident[2] = {0};
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < (round ? 200 : 10); i++) {
            SgbEngine *engine = make_engine(0, NULL, 0);
            Case staged = stage_gemm(&gemm, engine, NULL);
            assert_ok(case_enqueue(&staged, NULL));
            case_free(&staged);
            sgb_engine_destroy(engine);
        }
        CUDA(cuMemGetInfo, &available[round], &total);
        resident[round] = resident_bytes();
    }
    const int64_t device_growth = (int64_t)available[0] - (int64_t)available[1],
                  host_growth = resident[1] - resident[0];
    print_message("grown by %lld KiB on the device and %lld KiB on the host\n",
                  (long long)device_growth / 1024, (long long)host_growth / 1024);
    assert_true(device_growth <= 2 << 20 && host_growth <= 16 << 20);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fork_works_before_use_and_is_an_error_after),
        cmocka_unit_test(creating_an_engine_does_not_break_another_threads_capture),
        cmocka_unit_test(a_kernel_that_is_new_during_a_capture_is_compiled_and_captured),
        cmocka_unit_test(two_hundred_engines_leave_memory_flat),
    };
    child_of_unused_parent = child_status(start_child(create_and_multiply, NULL));
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
