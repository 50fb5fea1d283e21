// The benchmark's 1-bit products, beside cuBLASLt on the f16 values whose signs they take.
#include <stdlib.h>

#include "base/sizes.h"
#include "common/numbers.h"
#include "race.h"

typedef struct {
    Workload checked; // the baseline's, with our expected results
    SgbBinaryProduct product;
    int64_t copies, stride; // of w
} Work;

static void pack(const SgbEngine *engine, uint64_t bits, uint64_t values, int64_t rows, int64_t k,
                 const SgbLaunch *launch) {
    must(sgb_pack_signs(engine, &(SgbSigns){sizeof(SgbSigns), bits, values, rows, k, .dtype = SGB_F16},
                        launch));
}

static void enqueue_product(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    const Work *work = runner->work;
    SgbBinaryProduct product = work->product;
    product.w += (uint64_t)(call % work->copies * work->stride);
    product.force = runner->is_variant ? runner->name : NULL;
    must(sgb_binary_product(work->checked.engine, &product, launch));
}

static void enqueue_packing(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    const Work *work = runner->work;
    (void)call;
    pack(work->checked.engine, work->product.x, work->checked.product.a, work->product.m, work->product.k,
         launch);
}

static void enqueue_both(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    enqueue_packing(runner, call, launch);
    enqueue_product(runner, call, launch);
}

static bool is_right(const Runner *runner, const SgbLaunch *launch) {
    const Work *work = runner->work;
    workload_reset(&work->checked);
    runner->enqueue(runner, 0, launch);
    return workload_is_right(&work->checked, true);
}

static int32_t enter_ours(Race *race, const void *given, const char *variant) {
    const Work *work = given;
    SgbBinaryProduct product = work->product;
    SgbPlan *plan = NULL;
    product.force = variant;
    const int32_t status = sgb_binary_product_plan(race->bench->engine, &product, &plan);
    if (status == SGB_OK)
        race_enter_plan(
            race,
            (Runner){.enqueue = enqueue_product, .is_right = is_right, .work = work, .copies = work->copies},
            plan, variant);
    return status;
}

// Straight from the signs of the sampled values.
static void *expect(const Workload *w) {
    const int64_t k = w->product.k;
    uint16_t *x = workload_sample(w, false, w->product.a, 2 * k),
             *weights = workload_sample(w, true, w->product.b, 2 * k);
    uint16_t *out = must_allocate((size_t)(w->row_count * w->column_count), 2);
    for (int64_t i = 0; i < w->row_count * w->column_count; i++) {
        const uint16_t *row = x + i / w->column_count * k, *column = weights + i % w->column_count * k;
        int64_t sum = k;
        for (int64_t term = 0; term < k; term++)
            sum -= (row[term] ^ column[term]) >> 15 << 1;
        out[i] = sgb_round_f16((float)sum);
    }
    free(x);
    free(weights);
    return out;
}

void measure_binary(const Bench *bench, const Case *of, bool every_variant, Measurement *result) {
    Race race = {bench, of, result};
    Workload dense = workload_create(bench->engine, bench->reference, of, SGB_F16);
    const int64_t row_bytes = 4 * sgb_ceil_div(of->k, 32);
    Work work = {
        dense,
        {sizeof work.product, dense.product.out, .m = of->m, .n = of->n, .k = of->k, .out_dtype = SGB_F16},
        .stride = sgb_round_up(of->n * row_bytes, 256)};
    work.copies = workload_copies(of, work.stride);
    must(sgb_alloc(bench->engine, (uint64_t)(of->m * row_bytes), &work.product.x));
    must(sgb_alloc(bench->engine, (uint64_t)(work.copies * work.stride), &work.product.w));
    pack(bench->engine, work.product.x, dense.product.a, of->m, of->k, NULL);
    for (int64_t copy = 0; copy < work.copies; copy++)
        pack(bench->engine, work.product.w + (uint64_t)(copy * work.stride), workload_call(&dense, copy).b,
             of->n, of->k, NULL);
    work.checked.expected = expect(&dense);

    *result = (Measurement){.flops = 2.0 * (double)(of->m * of->n * of->k),
                            .bytes = (double)((of->m + of->n) * row_bytes + 2 * of->m * of->n)};
    must(enter_ours(&race, &work, NULL));
    race_enter_cublas(&race, &dense, false);
    if (every_variant)
        race_enter_variants(&race, SGB_FAMILY_BINARY, enter_ours, &work);
    race_enter_extra(&race, (Runner){"with_packing", .enqueue = enqueue_both, .is_right = is_right,
                                     .work = &work, .copies = work.copies});
    if (work.copies == 1)
        race_enter_extra(&race, (Runner){"packing", .enqueue = enqueue_packing, .work = &work})->bytes =
            (double)(of->m * (2 * of->k + row_bytes));
    race_run(&race);
    free(work.checked.expected);
    must(sgb_free(bench->engine, work.product.x));
    must(sgb_free(bench->engine, work.product.w));
    workload_free(&dense);
}
