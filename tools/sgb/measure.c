// The benchmark's dense products, and cuBLASLt as every product's baseline.
#include "base/sizes.h"
#include "cublas.h"
#include "harness/trial.h"
#include "race.h"
#include "workload.h"

static void enqueue_plan(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    const SgbProduct p = workload_call(runner->work, call);
    must(sgb_dense_plan_run(runner->own, &(SgbDenseAddresses){p.out, p.a, p.b, p.c}, launch));
}

// The layer's own entry point validates and plans every time.
static void enqueue_layer(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    (void)call, (void)launch;
    const Workload *workload = runner->work;
    const Case *of = workload->of;
    const SgbProduct *p = &workload->product;
    const bool swaps = of->op == SGB_BACKWARD_DW;
    const SgbGemm gemm = {p->out, swaps ? p->b : p->a, swaps ? p->a : p->b, 0, of->m, of->k, of->n, p->dtype,
                          0};
    must(layer_entry(of->op, of->tier)(workload->engine, &gemm));
}

static void enqueue_cublas(const Runner *runner, int64_t call, const SgbLaunch *launch) {
    const SgbProduct p = workload_call(runner->work, call);
    matmul_enqueue(runner->own, &p, launch->stream);
}

static bool is_right(const Runner *runner, const SgbLaunch *launch) {
    workload_reset(runner->work);
    runner->enqueue(runner, 0, launch);
    return workload_is_right(runner->work, runner->enqueue != enqueue_cublas);
}

static void release_cublas(const Runner *runner) {
    matmul_destroy(runner->own);
}

static int32_t enter_ours(Race *race, const void *work, const char *variant) {
    const Workload *workload = work;
    SgbProduct product = workload->product;
    SgbPlan *plan = NULL;
    product.force = variant ? variant : race->of->force;
    const int32_t status = sgb_product_plan(race->bench->engine, &product, &plan);
    if (status == SGB_OK)
        race_enter_plan(race,
                        (Runner){.enqueue = race->of->host_time ? enqueue_layer : enqueue_plan,
                                 .is_right = is_right,
                                 .work = work,
                                 .copies = workload->weight_copies},
                        plan, variant);
    return status;
}

void race_enter_cublas(Race *race, const Workload *workload, bool unsplit) {
    Matmul *matmul = matmul_create(&workload->product, unsplit);
    if (matmul)
        race->runners[race->count++] =
            (Runner){"cuBLASLt",     unsplit ? &race->result->unsplit_us : &race->result->baseline_us,
                     enqueue_cublas, is_right,
                     release_cublas, workload,
                     matmul,         workload->weight_copies};
}

void measure_dense(const Bench *bench, const Case *of, bool every_variant, Measurement *result) {
    Race race = {bench, of, result};
    // The scalar tier's rival is f32, whatever our operands are.
    const bool widened = of->tier == SGB_TIER_SCALAR && of->dtype != SGB_F32;
    Workload ours = workload_create(bench->engine, bench->reference, of, of->dtype);
    Workload theirs = widened ? workload_create(bench->engine, bench->reference, of, SGB_F32) : ours;
    const SgbProduct *p = &ours.product;
    *result = (Measurement){.flops = 2.0 * (double)p->m * (double)p->n * (double)p->k,
                            .bytes = (double)((p->m + p->n) * p->k * sgb_type_size(p->dtype) +
                                              p->m * p->n * sgb_type_size(p->out_dtype) * (p->c ? 2 : 1))};
    must(enter_ours(&race, &ours, NULL));
    race_enter_cublas(&race, &theirs, false);
    race_enter_cublas(&race, &theirs, true);
    if (every_variant && !of->host_time)
        race_enter_variants(&race, SGB_FAMILY_DENSE, enter_ours, &ours);
    race_run(&race);
    workload_free(&ours);
    if (widened)
        workload_free(&theirs);
}
