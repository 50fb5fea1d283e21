// Sixteen threads make 100,000 mixed calls on one engine, and every result is compared.
#include <stdatomic.h>
#include <stdlib.h>

#include "support/subject.h"

enum { THREADS = 16, TRIALS = 25, ROUNDS = 250 };

static uint64_t seed;
static atomic_int calls, wrong;

static Trial mixed_trial(int i, uint64_t *random) {
    const int64_t m = random_between(random, 1, 100), n = random_between(random, 1, 100),
                  k = random_between(random, 1, 600);
    Trial trial = trial_of_kind(i, m, n, k, (uint32_t)random_between(random, 0, 3));
    trial_vary(&trial, random);
    if (i / KINDS == 0)
        trial = trial_of_dw(i, 9001, m, n);
    trial_scatter(&trial, random_one_in(random, 2), random);
    trial.bias_gradient = i / KINDS == 1;
    return trial;
}

// Each thread has a stream of its own. One round in ten goes to the engine's stream, where all share the
// scratch.
static void *work(void *index) {
    uint64_t random = seed + (uint64_t) * (int *)index;
    Staged *staged = must_allocate(TRIALS, sizeof *staged);
    CuHandle own = 0;
    cuda_attach(subject.engine);
    CUDA(cuStreamCreate, &own, CU_STREAM_NON_BLOCKING);
    for (int i = 0; i < TRIALS; i++) {
        const Trial trial = mixed_trial(i, &random);
        SgbPlanInfo plan;
        staged[i] = trial_stage(&trial, subject.engine, subject.reference);
        must(trial_plan(&staged[i], &plan));
    }
    for (int round = 0; round < ROUNDS + ROUNDS / 10; round++) {
        const CuHandle stream = round % 11 == 10 ? sgb_engine_stream(subject.engine) : own;
        for (Staged *s = staged; s < staged + TRIALS; s++) {
            const Buffer *out = &s->parts[PART_OUT];
            const SgbLaunch launch = {sizeof launch, stream, s->launch.workspace,
                                      stream == own && round % 2 ? s->launch.workspace_bytes : 0};
            CUDA(cuMemcpyHtoDAsync, out->device, out->host, out->bytes, stream);
            must(trial_enqueue(s, &launch));
        }
        for (Staged *s = staged; s < staged + TRIALS; s++) {
            const Buffer *out = &s->parts[PART_OUT];
            CUDA(cuMemcpyDtoHAsync, s->got, out->device, out->bytes, stream);
            CUDA(cuStreamSynchronize, stream);
            wrong += memcmp(s->got, s->expected, out->bytes) != 0;
            calls += stream == own;
        }
    }
    for (int i = 0; i < TRIALS; i++)
        trial_free(&staged[i]);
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
