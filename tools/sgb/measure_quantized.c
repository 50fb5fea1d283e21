// The benchmark's quantised products, beside cuBLASLt on the weights that were quantised.
#include <stdlib.h>

#include "base/sizes.h"
#include "race.h"

typedef struct {
    Workload checked; // the baseline's, with our expected results
    SgbQuantizedProduct product;
    int64_t copies, stride; // of the codes and the scales, which lie together
} Work;

static SgbQuantized copy_of(const Work *work, int64_t call) {
    SgbQuantized weights = work->product.weights;
    weights.codes += (uint64_t)(call % work->copies * work->stride);
    weights.scales += (uint64_t)(call % work->copies * work->stride);
    return weights;
}

static void enqueue_product(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    const Work *work = runner->work;
    SgbQuantizedProduct product = work->product;
    product.weights = copy_of(work, call);
    product.force = runner->is_variant ? runner->name : NULL;
    must(sgb_quantized_product(work->checked.engine, &product, launch));
}

static bool is_right(const Runner *runner, const SgbLaunch *launch) {
    const Work *work = runner->work;
    workload_reset(&work->checked);
    enqueue_product(runner, 0, launch);
    return workload_is_right(&work->checked, true);
}

// Every call quantises the same values, but from another copy. A runner's `own` marks one scale for the
// matrix.
static void enqueue_quantize(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    const Work *work = runner->work;
    SgbQuantization q = {sizeof q, copy_of(work, call), workload_call(&work->checked, call).b,
                         .dtype = SGB_BF16};
    q.weights.format = runner->own ? SGB_FORMAT_FP8_TENSOR : q.weights.format;
    must(sgb_quantize(work->checked.engine, &q, launch));
}

static int32_t enter_ours(Race *race, const void *given, const char *variant) {
    const Work *work = given;
    SgbQuantizedProduct product = work->product;
    SgbPlan *plan = NULL;
    product.force = variant;
    const int32_t status = sgb_quantized_product_plan(race->bench->engine, &product, &plan);
    if (status == SGB_OK)
        race_enter_plan(
            race,
            (Runner){.enqueue = enqueue_product, .is_right = is_right, .work = work, .copies = work->copies},
            plan, variant);
    return status;
}

// The CPU engine quantises the sampled weights itself, so this checks the GPU's quantiser too.
static void *expect(const Work *work, const SgbEngine *reference) {
    const Workload *w = &work->checked;
    const int64_t k = w->product.k;
    void *a = workload_sample(w, false, w->product.a, 2 * k),
         *values = workload_sample(w, true, w->product.b, 2 * k);
    void *out = must_allocate((size_t)(w->row_count * w->column_count), 2);
    SgbQuantization q = {sizeof q, work->product.weights, (uintptr_t)values, .dtype = SGB_BF16};
    q.weights.rows = w->column_count;
    must(sgb_quantized_sizes(&q.weights));
    must(sgb_alloc(reference, q.weights.codes_bytes, &q.weights.codes));
    must(sgb_alloc(reference, q.weights.scales_bytes, &q.weights.scales));
    must(sgb_quantize(reference, &q, NULL));
    const SgbQuantizedProduct small = {sizeof small,         q.weights,         (uintptr_t)out,
                                       (uintptr_t)a,         .m = w->row_count, .dtype = SGB_BF16,
                                       .out_dtype = SGB_BF16};
    must(sgb_quantized_product(reference, &small, NULL));
    must(sgb_free(reference, q.weights.codes));
    must(sgb_free(reference, q.weights.scales));
    free(a);
    free(values);
    return out;
}

void measure_quantized(const Bench *bench, const Case *of, bool every_variant, Measurement *result) {
    Race race = {bench, of, result};
    Workload dense = workload_create(bench->engine, bench->reference, of, SGB_BF16);
    Work work = {dense,
                 {sizeof work.product,
                  {.rows = of->n, .columns = of->k, .format = of->format},
                  dense.product.out,
                  dense.product.a,
                  .m = of->m,
                  .dtype = SGB_BF16,
                  .out_dtype = SGB_BF16}};
    SgbQuantized *weights = &work.product.weights;
    must(sgb_quantized_sizes(weights));
    const int64_t bytes = (int64_t)(weights->codes_bytes + weights->scales_bytes),
                  codes = sgb_round_up((int64_t)weights->codes_bytes, 256);
    work.stride = sgb_round_up(codes + (int64_t)weights->scales_bytes, 256);
    work.copies = workload_copies(of, work.stride);
    must(sgb_alloc(bench->engine, (uint64_t)(work.copies * work.stride), &weights->codes));
    weights->scales = weights->codes + (uint64_t)codes;
    Runner quantizer = {"quantize", .enqueue = enqueue_quantize, .work = &work,
                        .copies = dense.weight_copies};
    for (int64_t copy = 0; copy < work.copies; copy++)
        enqueue_quantize(&quantizer, copy, NULL);
    work.checked.expected = expect(&work, bench->reference);

    *result = (Measurement){.flops = 2.0 * (double)(of->m * of->n * of->k),
                            .bytes = (double)(bytes + 2 * of->m * (of->k + of->n))};
    must(enter_ours(&race, &work, NULL));
    race_enter_cublas(&race, &dense, false);
    if (every_variant) {
        race_enter_variants(&race, SGB_FAMILY_QUANTIZED, enter_ours, &work);
        must(enter_ours(&race, &work, "dequantize"));
    }
    for (int i = 0; of->m == 1 && i < (of->format == SGB_FORMAT_FP8 ? 2 : 1); i++) {
        race_enter_extra(&race, quantizer)->bytes = (double)(bytes + 2 * of->k * of->n);
        quantizer.name = "quantize_tensor";
        quantizer.own = &work;
    }
    race_run(&race);
    free(work.checked.expected);
    must(sgb_free(bench->engine, weights->codes));
    workload_free(&dense);
}
