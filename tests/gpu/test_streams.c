// Graphs, streams, threads and contexts on a real driver.
#include <pthread.h>

#include "support/subject.h"

static CuHandle captured(const Case *staged, const SgbLaunch *launch) {
    const CuHandle stream = sgb_engine_stream(subject.engine);
    graph_begin(stream);
    assert_ok(case_enqueue(staged, launch));
    return graph_end(stream);
}

static void assert_replays(const Case *staged, CuHandle graph) {
    case_reset(staged);
    CUDA(cuGraphLaunch, graph, sgb_engine_stream(subject.engine));
    assert_true(case_matches(staged, "a replay"));
}

TEST(a_graph_outlives_other_graphs_and_larger_calls) {
    const Gemm gemm = gemm_of_dw(3, 32768, 640, 640), larger = gemm_of_dw(3, 40000, 704, 704);
    Case first = stage_gemm(&gemm, subject.engine, subject.reference),
         second = stage_gemm(&larger, subject.engine, NULL);
    assert_ok(case_plan(&first));
    assert_true(case_passes(&first, NULL, "the direct call"));
    for (int with_workspace = 0; with_workspace < 2; with_workspace++) {
        const CuHandle graph = captured(&first, with_workspace ? &first.launch : NULL);
        CUDA(cuGraphExecDestroy, captured(&second, NULL));
        assert_ok(case_enqueue(&second, NULL));
        assert_replays(&first, graph);
        CUDA(cuGraphExecDestroy, graph);
    }
    case_free(&first);
    case_free(&second);
}

TEST(every_kind_of_call_can_be_captured) {
    for (int kind = 0; kind < KINDS; kind++) {
        Gemm gemms[] = {gemm_of_kind(kind, 33, 65, 0, 0),
                        gemm_of_kind(kind, 301, 203, 1001, SGB_TRANSPOSE_A | SGB_TRANSPOSE_B),
                        gemm_of_dw(kind, 9001, 67, 35), gemm_of_kind(kind, 1, 100, 9001, 0)};
        gemms[3].bias_gradient = true;
        for (size_t i = 0; i < SGB_COUNT(gemms); i++) {
            Case staged = stage_gemm(&gemms[i], subject.engine, subject.reference);
            assert_ok(case_plan(&staged));
            const CuHandle graph = captured(&staged, &staged.launch);
            assert_replays(&staged, graph);
            CUDA(cuGraphExecDestroy, graph);
            case_free(&staged);
        }
    }
}

// A kernel may start before the one in front of it ends, and must still see all that that one wrote.
// Each GEMM here reads the last one's output as its A, and later as its B.
TEST(a_product_sees_the_one_before_it) {
    enum { LINKS = 24 };
    for (int i = 0; i < 3 * KINDS; i++) {
        const int64_t side = INT64_C(64) << 2 * (i / KINDS);
        Gemm gemm = gemm_of_kind(i, side, side, side, SGB_SCALED);
        gemm.product.alpha = 1 / sqrtf((float)side);
        Case staged = stage_gemm(&gemm, subject.engine, NULL);
        const Array results[] = {array_filled(gemm.product.dtype, side * side * LINKS, NAN),
                                 array_filled(gemm.product.dtype, side * side * LINKS, NAN)};
        const size_t bytes = (size_t)(side * side * sgb_type_size(gemm.product.dtype));
        for (int waits = 0; waits < 2; waits++) {
            for (size_t link = 0; link < LINKS; link++) {
                SgbProduct p = *product_in(&staged);
                p.out = results[waits].device + link * bytes;
                if (link > 0)
                    *(link < LINKS / 2 ? &p.a : &p.b) = p.out - bytes;
                assert_ok(sgb_product(subject.engine, &p, NULL));
                if (waits)
                    assert_ok(sgb_engine_synchronize(subject.engine));
            }
            array_pull(&results[waits]);
        }
        assert_true(isfinite(array_get(&results[1], results[1].count - 1)));
        assert_int_equal(memcmp(results[0].host, results[1].host, LINKS * bytes), 0);
        array_free(&results[0]);
        array_free(&results[1]);
        case_free(&staged);
    }
}

typedef struct {
    const Case *staged;
    CuHandle before, after; // the thread's context
    int32_t status;
} Visitor;

static void *visit(void *argument) {
    Visitor *visitor = argument;
    if (visitor->before)
        CUDA(cuCtxSetCurrent, visitor->before);
    visitor->status = case_enqueue(visitor->staged, NULL);
    CUDA(cuCtxGetCurrent, &visitor->after);
    return NULL;
}

static CuHandle make_context(void) {
    CuHandle context = 0;
    CUDA(cuCtxCreate, &context, NULL, 0, 0, 0);
    CUDA(cuCtxPopCurrent, &context);
    return context;
}

TEST(a_thread_keeps_its_context) {
    const Gemm gemm = gemm_of_kind(3, 100, 104, 96, 0);
    Case staged = stage_gemm(&gemm, subject.engine, subject.reference);
    const CuHandle contexts[] = {0, make_context()};
    for (size_t i = 0; i < SGB_COUNT(contexts); i++) {
        Visitor visitor = {&staged, contexts[i], 1, SGB_ERR_PANIC};
        pthread_t thread;
        case_reset(&staged);
        assert_int_equal(pthread_create(&thread, NULL, visit, &visitor), 0);
        assert_int_equal(pthread_join(thread, NULL), 0);
        assert_int_equal(visitor.status, SGB_OK);
        assert_int_equal(visitor.after, visitor.before);
        assert_true(case_matches(&staged, "a new thread"));
    }
    CUDA(cuCtxDestroy, contexts[1]);
    case_free(&staged);
}

TEST(an_engine_runs_in_the_callers_context_and_stream) {
    SgbEngineOptions options = {.size = sizeof options, .context = make_context(), .force = subject.force};
    SgbEngine *engine = NULL;
    CUDA(cuCtxPushCurrent, options.context);
    CUDA(cuStreamCreate, &options.stream, 0);
    CUDA(cuCtxPopCurrent, &options.context);
    assert_ok(sgb_engine_create_with(&options, &engine));
    assert_int_equal(sgb_engine_stream(engine), options.stream);
    const Gemm gemm = gemm_of_dw(4, 9001, 72, 40);
    Case staged = stage_gemm(&gemm, engine, subject.reference);
    assert_true(case_passes(&staged, NULL, "the caller's context"));
    case_free(&staged);
    sgb_engine_destroy(engine);
    CUDA(cuStreamDestroy, options.stream); // both are still the caller's
    CUDA(cuCtxDestroy, options.context);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_graph_outlives_other_graphs_and_larger_calls),
        cmocka_unit_test(every_kind_of_call_can_be_captured),
        cmocka_unit_test(a_product_sees_the_one_before_it),
        cmocka_unit_test(a_thread_keeps_its_context),
        cmocka_unit_test(an_engine_runs_in_the_callers_context_and_stream),
    };
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
