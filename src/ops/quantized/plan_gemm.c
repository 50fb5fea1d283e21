// Plans a quantised GEMM: a fused kernel, or dequantising into the workspace for a dense one.
#include "ops/dense/costs.h"
#include "ops/dense/plan.h"
#include "ops/quantized/kernels.h"

typedef struct {
    bool is_fused;
    SgbQuantizedKernel kernel;
    uint64_t values_at[2]; // otherwise, of the decoded activations and weights
    SgbGemmChoice dense;
} Choice;
SGB_CHOICE(Choice);

static SgbDecoding decoding_of(const SgbQuantizedProblem *p) {
    const bool forward = p->dense.b_layout == SGB_K_MAJOR;
    if (p->weights.code == SGB_CODE_E4M3)
        return forward ? SGB_FP8 : SGB_FP8_DX;
    if (p->weights.code == SGB_CODE_E2M1)
        return !forward ? SGB_FP4_DX : p->weights.group_shift == 6 ? SGB_FP4_64 : SGB_FP4_128;
    return !forward ? SGB_SIGNS_DX : p->activations.code ? SGB_SIGNS_BY_FP8 : SGB_SIGNS;
}

static SgbTiled fused(const SgbDevice *device, const SgbQuantizedProblem *p,
                      const SgbQuantizedKernel *kernel) {
    return (SgbTiled){device,
                      &kernel->variant,
                      p->dense,
                      p->activations.code ? sgb_stored_codes(&p->activations) : sgb_stored_a(&p->dense),
                      sgb_stored_codes(&p->weights),
                      sgb_tiling(&p->dense, &kernel->variant, false),
                      kernel->slot,
                      kernel->shared_bytes};
}

static bool can_run(const SgbTiled *gemm) {
    const SgbGemmProblem *p = &gemm->problem;
    if (gemm->variant->backend != SGB_WGMMA)
        return gemm->tiling.units <= SGB_MAX_UNITS && p->k / SGB_MAX_UNITS < gemm->variant->tile_k;
    return gemm->a.args.alignment == 16 && gemm->b.args.alignment == 16 && gemm->b.row_bytes % 16 == 0 &&
           !(gemm->a.args.pitch >> 40) &&
           sgb_max(sgb_max(p->m, p->n), sgb_max(p->k, gemm->tiling.units)) <= SGB_MAX_UNITS;
}

static void emit_fused(SgbSink *sink, const SgbQuantizedProblem *p, const SgbQuantizedKernel *kernel) {
    const SgbTiled gemm = fused(sink->device, p, kernel);
    const SgbVariant *v = gemm.variant;
    SgbStep step;
    sgb_start_blocks(&step, &gemm);
    memcpy(step.args + offsetof(SgbQuantizedArgs, weights), &p->weights, sizeof p->weights);
    if (v->backend == SGB_WGMMA) {
        sgb_add_map(&step, offsetof(SgbTmaQuantizedArgs, a_map), &gemm.a, 2, 64,
                    (int)sgb_min(p->dense.m, v->tile_m));
        sgb_add_map(&step, offsetof(SgbTmaQuantizedArgs, codes_map), &gemm.b, 2,
                    sgb_is_for_few_rows(v) ? 64 : v->tile_k * p->weights.code / 16 + 8, v->tile_n);
    }
    sgb_emit(sink, SGB_FAMILY_QUANTIZED, &step);
}

// Gives its cycles, or infinity if there is none.
static double choose_fused(const SgbPlanner *planner, const SgbQuantizedProblem *p,
                           SgbQuantizedKernel *best) {
    const SgbDevice *device = planner->device;
    double least = INFINITY;
    for (int i = 0; i < sgb_quantized_variant_count; i++) {
        SgbQuantizedKernel kernel;
        if (!sgb_force_allows(&planner->force, i) ||
            !sgb_quantized_kernel(device, i, decoding_of(p), &kernel))
            continue;
        const SgbTiled gemm = fused(device, p, &kernel);
        const double cycles = sgb_tiled_cycles(&gemm);
        if (cycles < least && can_run(&gemm)) {
            least = cycles;
            *best = kernel;
        }
    }
    return least;
}

// Operand 0 is the activations and 1 the weights. Its code is 0 if there is nothing to decode.
static SgbCoding decoded(const SgbQuantizedProblem *p, int operand, uint64_t to) {
    const SgbCodes *codes = operand ? &p->weights : &p->activations;
    return p->dense.k
               ? (SgbCoding){*codes, sgb_row_major(to, p->dense.b.type, sgb_round_up(codes->columns, 64))}
               : (SgbCoding){0};
}

static SgbGemmProblem on_decoded(const SgbQuantizedProblem *p, const Choice *choice, uint64_t workspace) {
    SgbGemmProblem dense = p->dense;
    for (int i = 0; i < 2; i++) {
        const SgbCoding coding = decoded(p, i, workspace + choice->values_at[i]);
        if (coding.matrix.code)
            sgb_give_values(&dense, i, coding.values);
    }
    sgb_dense_normalise(&dense);
    return dense;
}

// Gives the cycles, or infinity if the workspace is too small.
static double choose_detour(SgbPlanner *planner, const SgbQuantizedProblem *p, Choice *choice) {
    const SgbForce force = planner->force;
    double cycles = 0;
    if (p->dense.k && !force.by_backend && !sgb_force_allows(&force, sgb_quantized_variant_count))
        return INFINITY;
    for (int i = 0; i < 2; i++) {
        const SgbCoding coding = decoded(p, i, 0);
        const int64_t bytes = sgb_times(coding.matrix.rows, coding.values.row);
        const bool is_only_way = p->weights.band_shift;
        if ((bytes > sgb_spare_bytes(planner) && !is_only_way) || bytes >> 40)
            return INFINITY;
        choice->values_at[i] = sgb_reserve(planner, bytes);
        if (bytes)
            cycles += sgb_support_cycles(planner->device, (double)bytes * (1 + coding.matrix.code / 16.0));
    }
    const SgbGemmProblem dense = on_decoded(p, choice, SGB_WORKSPACE_ALIGNMENT);
    planner->force =
        force.by_backend
            ? sgb_match_force(&sgb_dense_kernels, force.name)
            : sgb_force_on_tier(&planner->engine_forces[sgb_op_index(SGB_FAMILY_DENSE)], dense.tier);
    return sgb_dense_choose(planner, &dense, &choice->dense) == SGB_OK ? cycles + choice->dense.cycles
                                                                       : INFINITY;
}

int32_t sgb_choose_quantized_gemm(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbQuantizedProblem *p = problem;
    Choice *chosen = choice;
    SgbPlanner after_detour = *planner;
    // No fused kernel decodes blocks, which are meant for the fp8 op.
    const double direct =
        p->dense.k && !p->weights.band_shift ? choose_fused(planner, p, &chosen->kernel) : INFINITY;
    chosen->is_fused = direct <= choose_detour(&after_detour, p, chosen);
    if (!chosen->is_fused)
        planner->reserved = after_detour.reserved;
    else if (direct == INFINITY)
        return sgb_uncovered(&planner->force,
                             "m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64
                             " in this format and with this workspace",
                             p->dense.m, p->dense.n, p->dense.k);
    return SGB_OK;
}

void sgb_emit_quantized_gemm(SgbSink *sink, const void *problem, const void *choice) {
    const SgbQuantizedProblem *p = problem;
    const Choice *chosen = choice;
    if (chosen->is_fused) {
        emit_fused(sink, p, &chosen->kernel);
        return;
    }
    for (int i = 0; i < 2; i++) {
        const SgbCoding coding = decoded(p, i, sink->workspace + chosen->values_at[i]);
        if (coding.matrix.code)
            sgb_emit_dequantize(sink, &coding, NULL);
    }
    const SgbGemmProblem dense = on_decoded(p, chosen, sink->workspace);
    sgb_dense_emit(sink, &dense, &chosen->dense);
}
