// The benchmark's QR factorisations, beside cublas<t>geqrfBatched. Both work in place, so each call of either
// first copies the matrices.
#include <stdlib.h>

#include "base/sizes.h"
#include "cublas.h"
#include "harness/values.h"
#include "race.h"

enum { DISTINCT = 3 }; // matrices, which the batch repeats

typedef struct {
    const SgbEngine *engine;
    SgbQrFactor factor;
    uint64_t source, pointers; // the second are the matrices' addresses, and then tau's
    size_t matrix_bytes;
    char *expected; // the distinct matrices' packed forms
} Work;

static void enqueue(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    (void)call;
    const Work *work = runner->work;
    const SgbQrFactor *f = &work->factor;
    CUDA(cuMemcpyDtoDAsync, f->a, work->source, work->matrix_bytes * (size_t)f->batch, launch->stream);
    if (runner->own)
        must(sgb_plan_run(runner->own, launch));
    else
        cublas_factor(f, work->pointers, work->pointers + 8 * (uint64_t)f->batch, launch->stream);
}

static double element(const Work *work, const char *matrix, int64_t i) {
    return work->factor.dtype == SGB_F64 ? ((const double *)matrix)[i] : ((const float *)matrix)[i];
}

// Ours has the CPU engine's bytes in the first, a middle and the last matrix. The baseline's are close to
// them.
static bool is_right(const Runner *runner, const SgbLaunch *launch) {
    const Work *work = runner->work;
    const SgbQrFactor *f = &work->factor;
    char *got = must_allocate(work->matrix_bytes, 1);
    bool right = true;
    enqueue(runner, 0, launch);
    for (int64_t i = 0; i < 3; i++) {
        const size_t matrix = (size_t)((f->batch - 1) * i / 2);
        const char *expected = work->expected + matrix % DISTINCT * work->matrix_bytes;
        double error = 0, norm = 0;
        must(sgb_download(work->engine, got, f->a + matrix * work->matrix_bytes, work->matrix_bytes));
        for (int64_t j = 0; j < f->m * f->n; j++) {
            error += fabs(fabs(element(work, got, j)) - fabs(element(work, expected, j)));
            norm += fabs(element(work, expected, j));
        }
        right =
            right && (runner->own ? memcmp(got, expected, work->matrix_bytes) == 0 : error <= 1e-2 * norm);
    }
    free(got);
    return right;
}

static void fill(Work *work, const SgbEngine *reference, size_t size) {
    SgbQrFactor small = work->factor;
    const size_t batch = (size_t)small.batch;
    uint64_t *pointers = must_allocate(2 * batch, sizeof *pointers);
    work->expected = must_allocate(DISTINCT, work->matrix_bytes);
    for (uint64_t i = 0; i < DISTINCT * work->matrix_bytes / size; i++)
        if (size == 8)
            ((double *)work->expected)[i] = random_double(VALUES_ORDINARY, 1, i);
        else
            store_value(SGB_F32, (uintptr_t)work->expected + 4 * i, VALUES_ORDINARY, false, 1, i);
    must(sgb_upload(work->engine, work->source, work->expected,
                    (uint64_t)sgb_min(DISTINCT, small.batch) * work->matrix_bytes));
    for (size_t i = 0; i < batch; i++) {
        if (i >= DISTINCT)
            CUDA(cuMemcpyDtoDAsync, work->source + i * work->matrix_bytes,
                 work->source + i % DISTINCT * work->matrix_bytes, work->matrix_bytes,
                 sgb_engine_stream(work->engine));
        pointers[i] = small.a + i * work->matrix_bytes;
        pointers[batch + i] = small.tau + i * (size_t)small.tau_stride * size;
    }
    must(sgb_upload(work->engine, work->pointers, pointers, 2 * batch * sizeof *pointers));
    free(pointers);
    small.a = (uintptr_t)work->expected;
    small.batch = DISTINCT;
    must(sgb_alloc(reference, DISTINCT * (size_t)small.tau_stride * size, &small.tau));
    must(sgb_qr_factor(reference, &small, NULL));
    must(sgb_free(reference, small.tau));
}

void measure_qr(const Bench *bench, const Case *of, bool every_variant, Measurement *result) {
    (void)every_variant;
    const size_t size = of->dtype == SGB_F64 ? 8 : 4, batch = (size_t)of->k;
    const int64_t k = sgb_min(of->m, of->n);
    Race race = {bench, of, result};
    Work work = {bench->engine,
                 {sizeof work.factor, .m = of->m, .n = of->n, .batch = of->k, .a_stride = of->m * of->n,
                  .tau_stride = k, .dtype = of->dtype},
                 .matrix_bytes = (size_t)(of->m * of->n) * size};
    uint64_t *const buffers[] = {&work.source, &work.factor.a, &work.factor.tau, &work.pointers};
    const size_t each[] = {work.matrix_bytes, work.matrix_bytes, (size_t)k * size, 16};
    for (size_t i = 0; i < SGB_COUNT(buffers); i++)
        must(sgb_alloc(bench->engine, (uint64_t)sgb_times(of->k, (int64_t)each[i]), buffers[i]));
    fill(&work, bench->reference, size);

    *result = (Measurement){.flops = 2.0 * (double)batch * (double)(k * k) *
                                     ((double)sgb_max(of->m, of->n) - (double)k / 3),
                            .bytes = 2.0 * (double)(batch * work.matrix_bytes)};
    const Runner runner = {"cuBLAS", &result->baseline_us, enqueue, is_right, .work = &work};
    SgbPlan *plan = NULL;
    must(sgb_qr_factor_plan(bench->engine, &work.factor, &plan));
    race_enter_plan(&race, runner, plan, NULL);
    if (cublas_can_factor())
        race.runners[race.count++] = runner;
    race_run(&race);
    for (size_t i = 0; i < SGB_COUNT(buffers); i++)
        must(sgb_free(bench->engine, *buffers[i]));
    free(work.expected);
}
