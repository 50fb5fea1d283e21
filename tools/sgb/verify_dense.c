// sgb verify's checks of dense products.
#include <stdio.h>

#include "base/sizes.h"
#include "harness/trial.h"
#include "verify.h"

enum { EDGE_TRIALS = 24 };

// Whether the kernel is among those asked for, and takes the trial's operation, type, tier and layouts.
static bool takes(const Verifier *verifier, const SgbKernelInfo *kernel, const Trial *sort) {
    const char *force = verifier->force;
    const SgbProduct *p = &sort->product;
    return kernel->family == SGB_FAMILY_DENSE &&
           kernel->role == (sort->bias_gradient ? SGB_KERNEL_BIAS_GRADIENT : SGB_KERNEL_PRODUCT) &&
           kernel->tier == p->tier && (kernel->dtypes >> p->dtype & 1) && (kernel->layouts >> p->flags & 1) &&
           (!force || !*force || strcmp(force, kernel->kernel_family) == 0 ||
            strcmp(force, kernel->variant) == 0);
}

// Runs the kernel's variant with the workspace that it asks for, and then with none if it can.
// False if this problem did not reach that very kernel.
static bool run_forced(Verifier *verifier, Staged *staged, const SgbKernelInfo *kernel) {
    SgbPlanInfo plan;
    staged->product.force = kernel->variant;
    const int32_t status = trial_plan(staged, &plan);
    if (status == SGB_ERR_UNCOVERED)
        return false;
    must(status);
    record(verifier, trial_passes(staged, &staged->launch, kernel->name));
    if (plan.workspace_bytes) {
        const SgbLaunch bare = {.size = sizeof bare,
                                .stream = SGB_STREAM_LEGACY}; // where there is no scratch
        trial_reset(staged);
        const int32_t bare_status = trial_enqueue(staged, &bare);
        if (bare_status != SGB_ERR_UNCOVERED) {
            must(bare_status);
            CUDA(cuStreamSynchronize, SGB_STREAM_LEGACY);
            record(verifier, trial_matches(staged, kernel->name));
        }
    }
    return strcmp(plan.kernel, kernel->name) == 0;
}

static void check_edges(Verifier *verifier, const SgbKernelInfo *kernel, const Trial *sort) {
    uint64_t *random = &verifier->random;
    int reached = 0;
    for (int i = 0; i < EDGE_TRIALS; i++) {
        Trial trial = *sort;
        SgbProduct *p = &trial.product;
        p->m = around(kernel->tile_m, i, random);
        p->n = around(kernel->tile_n, i + i / 6 + 2, random);
        // Long reductions go round the stages more than once.
        p->k = i % 2 ? around(kernel->tile_k, i / 2, random)
                     : kernel->tile_k * (2 * kernel->stages + 1) + random_between(random, -9, 9);
        if (trial.bias_gradient && i % 4 == 0)
            p->k += 2 * (int64_t)SGB_GRADIENT_SEGMENT;
        trial_vary(&trial, random);
        if (i % 3 != 1) // some variants write only whole 16-byte chunks
            p->n = i % 6 == 0 ? p->n : sgb_round_up(p->n, 8);
        trial_scatter(&trial, i % 3 != 1, random);
        Staged staged = trial_stage(&trial, verifier->engine, verifier->reference);
        reached += run_forced(verifier, &staged, kernel);
        trial_free(&staged);
    }
    require_reached(verifier, kernel, reached);
}

// An output with more tiles than the GPU has blocks: with a bias, or accumulating three segments.
static Staged stage_many_tiles(Verifier *verifier, Trial trial, bool accumulates) {
    SgbProduct *p = &trial.product;
    p->m = p->tier == SGB_TIER_TENSOR ? 2248 : 1096;
    p->n = p->tier == SGB_TIER_TENSOR ? 2952 : 2040;
    p->k = accumulates ? 584 : 136;
    p->segment = accumulates ? 256 : 0;
    p->out_dtype = accumulates ? SGB_F32 : p->dtype;
    p->c_shape = SGB_ADDEND_ROW;
    trial.addend = accumulates ? ADDEND_IN_PLACE : ADDEND_APART;
    trial.seed = random_bits(&verifier->random);
    return trial_stage(&trial, verifier->engine, verifier->reference);
}

static void check_sort(Verifier *verifier, const Trial *sort) {
    // The same kernels serve bf16 and f16, so those take one large problem each, and f32 takes both.
    const int dtype = sort->product.dtype, wanted = dtype == SGB_F32 ? 2 : 1;
    Staged large[2];
    int staged = 0;
    for (int i = 0; i < verifier->info.kernels; i++) {
        const SgbKernelInfo kernel = kernel_info(verifier->engine, i);
        if (!takes(verifier, &kernel, sort))
            continue;
        check_edges(verifier, &kernel, sort);
        for (; staged < wanted; staged++)
            large[staged] = stage_many_tiles(verifier, *sort, staged == 1 || dtype == SGB_F16);
        for (int j = 0; j < staged; j++)
            run_forced(verifier, &large[j], &kernel);
    }
    while (staged > 0)
        trial_free(&large[--staged]);
}

void verify_dense_kernels(Verifier *verifier) {
    static const uint32_t FLAGS[] = {0, SGB_TRANSPOSE_A, SGB_TRANSPOSE_B,
                                     0}; // the last is for bias gradients
    const int sorts = KINDS * (int)SGB_COUNT(FLAGS);
    for (int i = 0; i < sorts; i++) {
        Trial sort = trial_of_kind(i, 0, 0, 0, FLAGS[i / KINDS]);
        sort.bias_gradient = i >= sorts - KINDS;
        show_progress("verifying", "every kernel", i, sorts);
        check_sort(verifier, &sort);
    }
}

// False, with nothing staged, if a variant is forced that does not cover the trial.
static bool stage(const Verifier *verifier, const Trial *trial, bool compared, Staged *staged) {
    SgbPlanInfo plan;
    *staged = trial_stage(trial, verifier->engine, compared ? verifier->reference : NULL);
    const int32_t status = trial_plan(staged, &plan);
    if (status == SGB_ERR_UNCOVERED && verifier->force) {
        trial_free(staged);
        return false;
    }
    must(status);
    return true;
}

void verify_dense_shapes(Verifier *verifier) {
    uint64_t *random = &verifier->random;
    const bool on_gpu = verifier->info.device >= 0;
    const int trials = on_gpu ? 400 : 100, longest = on_gpu ? 9 : 7;
    for (int i = 0; i < trials; i++) {
        int64_t sizes[3];
        for (int j = 0; j < 3; j++)
            sizes[j] = random_size(random, longest + (j == 2));
        Trial trial = trial_of_kind(i, sizes[0], sizes[1], sizes[2], (uint32_t)random_between(random, 0, 3));
        Staged staged;
        trial_vary(&trial, random);
        trial_scatter(&trial, random_one_in(random, 2), random);
        show_progress("verifying", "random shapes", i, trials);
        if (!stage(verifier, &trial, true, &staged))
            continue;
        record(verifier, trial_passes(&staged, &staged.launch, "the planner's choice"));
        trial_free(&staged);
    }
}

// The three products of a layer, for each type and tier.
enum { LAYER_TRIALS = 3 * KINDS };

static Trial layer_trial(const Verifier *verifier, int i) {
    const int64_t scale = verifier->info.device >= 0 ? 8 : 1;
    if (i / KINDS < 2)
        return trial_of_kind(i, 41 * scale, 72 * scale, 129 * scale, i / KINDS ? SGB_TRANSPOSE_B : 0);
    return trial_of_dw(i, 9001, 9 * scale, 17 * scale);
}

void verify_dense_repeats(Verifier *verifier) {
    for (int i = 0; i < LAYER_TRIALS; i++) {
        const Trial trial = layer_trial(verifier, i);
        Staged staged;
        if (!stage(verifier, &trial, true, &staged))
            continue;
        for (int run = 0; run < 10; run++)
            record(verifier, trial_passes(&staged, &staged.launch, "a repeat run"));
        trial_free(&staged);
    }
}

void verify_dense_graphs(Verifier *verifier) {
    const CuHandle stream = sgb_engine_stream(verifier->engine);
    for (int i = 0; i < 2 * LAYER_TRIALS; i++) {
        const Trial trial = layer_trial(verifier, i / 2);
        Staged staged;
        if (!stage(verifier, &trial, true, &staged))
            continue;
        graph_begin(stream);
        must(trial_enqueue(&staged, i % 2 ? &staged.launch : NULL));
        const CuHandle graph = graph_end(stream);
        for (int run = 0; run < 2; run++) {
            trial_reset(&staged);
            CUDA(cuGraphLaunch, graph, stream);
            record(verifier, trial_matches(&staged, "a graph's replay"));
        }
        CUDA(cuGraphExecDestroy, graph);
        trial_free(&staged);
    }
}

// The result of `rows` rows from `first_row` on.
static bool run_rows(const Verifier *verifier, Trial trial, int64_t first_row, int64_t rows, Staged *staged) {
    trial.first_row = first_row;
    trial.product.m = rows;
    if (!stage(verifier, &trial, false, staged))
        return false;
    must(trial_enqueue(staged, &staged->launch));
    trial_fetch(staged);
    return true;
}

void verify_dense_batches(Verifier *verifier) {
    static const int64_t BATCHES[] = {1, 2, 17, 33, 64, 128, 257, 1024};
    const int64_t most = 2100, width = verifier->info.device >= 0 ? 1024 : 96;
    for (int i = 0; i < 2 * KINDS; i++) {
        const Trial trial = trial_of_kind(i, 0, width, width, i / KINDS ? SGB_TRANSPOSE_B : 0);
        const size_t row_bytes = (size_t)(width * sgb_type_size(trial.product.dtype));
        Staged whole, part;
        if (!run_rows(verifier, trial, 0, most, &whole))
            continue;
        for (size_t j = 0; j < SGB_COUNT(BATCHES); j++) {
            const int64_t first = random_between(&verifier->random, 0, most - BATCHES[j]);
            if (!run_rows(verifier, trial, first, BATCHES[j], &part))
                continue;
            const bool equal = memcmp(trial_row(&part, 0, 0), trial_row(&whole, 0, first),
                                      (size_t)BATCHES[j] * row_bytes) == 0;
            if (!equal)
                fprintf(stderr, "\n%s rows differ between batches of %d and %d\n",
                        type_name(trial.product.dtype), (int)BATCHES[j], (int)most);
            record(verifier, equal);
            trial_free(&part);
        }
        trial_free(&whole);
    }
}
