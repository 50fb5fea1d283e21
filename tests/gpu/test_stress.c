// Sixteen threads make 100,000 mixed calls on one engine, and every result is compared.
#include <stdatomic.h>
#include <stdlib.h>

#include "support/subject.h"

enum { THREADS = 16, CASES = 25, ROUNDS = 250 };

static uint64_t seed;
static atomic_int calls, wrong;

static Gemm mixed_gemm(int i, uint64_t *random) {
    const int64_t m = random_between(random, 1, 100), n = random_between(random, 1, 100),
                  k = random_between(random, 1, 600);
    Gemm gemm = gemm_of_kind(i, m, n, k, (uint32_t)random_between(random, 0, 3));
    gemm_vary(&gemm, random);
    if (i / KINDS == 0)
        gemm = gemm_of_dw(i, 9001, m, n);
    gemm_scatter(&gemm, random_one_in(random, 2), random);
    gemm.bias_gradient = i / KINDS == 1;
    return gemm;
}

// Each thread has a stream of its own. One round in ten goes to the engine's stream, where all share the
// scratch.
static void *work(void *index) {
    uint64_t random = seed + (uint64_t) * (int *)index;
    Case *staged = must_allocate(CASES, sizeof *staged);
    CuHandle own = 0;
    cuda_attach(subject.engine);
    CUDA(cuStreamCreate, &own, CU_STREAM_NON_BLOCKING);
    for (int i = 0; i < CASES; i++) {
        const Gemm gemm = mixed_gemm(i, &random);
        staged[i] = stage_gemm(&gemm, subject.engine, subject.reference);
        must(case_plan(&staged[i]));
    }
    for (int round = 0; round < ROUNDS + ROUNDS / 10; round++) {
        const CuHandle stream = round % 11 == 10 ? sgb_engine_stream(subject.engine) : own;
        for (Case *s = staged; s < staged + CASES; s++) {
            const Buffer *out = &s->buffers[PART_OUT];
            const SgbLaunch launch = {sizeof launch, stream, s->launch.workspace,
                                      stream == own && round % 2 ? s->launch.workspace_bytes : 0};
            CUDA(cuMemcpyHtoDAsync, out->device, out->first, out->bytes, stream);
            must(case_enqueue(s, &launch));
        }
        for (Case *s = staged; s < staged + CASES; s++) {
            const Buffer *out = &s->buffers[PART_OUT];
            CUDA(cuMemcpyDtoHAsync, out->got, out->device, out->bytes, stream);
            CUDA(cuStreamSynchronize, stream);
            wrong += memcmp(out->got, out->expected, out->bytes) != 0;
            calls += stream == own;
        }
    }
    for (int i = 0; i < CASES; i++)
        case_free(&staged[i]);
    free(staged);
    CUDA(cuStreamDestroy, own);
    return NULL;
}

TEST(every_result_has_the_right_bytes) {
    seed = test_seed();
    run_threads(THREADS, work);
    assert_int_equal(calls, 100000);
    assert_int_equal(wrong, 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_result_has_the_right_bytes)};
    subject_open(argc, argv);
    return subject_close(cmocka_run_group_tests(tests, NULL, NULL));
}
