// Plans a quantised GEMM: a fused kernel, or dequantising into the workspace for a dense one.
#include "base/error.h"
#include "ops/dense/costs.h"
#include "ops/quantized/kernels.h"

static const char *const THROUGH_WORKSPACE = "dequantize";

int32_t sgb_quantized_force(const char *name, int *force) {
    *force = !name || !*name ? SGB_ANY_VARIANT : SGB_THROUGH_WORKSPACE;
    if (*force == SGB_ANY_VARIANT || strcmp(name, THROUGH_WORKSPACE) == 0)
        return SGB_OK;
    for (*force = 0; *force < sgb_quantized_variant_count; ++*force)
        if (strcmp(name, sgb_quantized_variants[*force].variant.name) == 0)
            return SGB_OK;
    return sgb_fail(SGB_ERR_INVALID_ARG, "force is \"%s\", which is neither %s nor a quantised variant", name,
                    THROUGH_WORKSPACE);
}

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
                    v->tile_k * p->weights.code / 16 + 8, v->tile_n);
    }
    sgb_emit(sink, SGB_FAMILY_QUANTIZED, &step);
}

// Gives its cycles, or infinity if there is none.
static double choose_fused(const SgbDevice *device, const SgbQuantizedProblem *p, SgbQuantizedKernel *best) {
    double least = INFINITY;
    for (int i = 0; i < sgb_quantized_variant_count; i++) {
        SgbQuantizedKernel kernel;
        if ((p->force != SGB_ANY_VARIANT && p->force != i) ||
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

// The way through the workspace.
typedef struct {
    SgbCoding codings[2];
    int count;
    SgbGemmProblem dense;
    SgbChoice choice;
} Detour;

// Reserves the values' room. Gives the cycles, or infinity if the workspace is too small.
static double choose_detour(SgbSink *sink, const SgbQuantizedProblem *p, Detour *detour) {
    const SgbCodes *operands[] = {&p->activations, &p->weights};
    double cycles = 0;
    *detour = (Detour){.dense = p->dense};
    for (int i = 0; i < 2; i++) {
        if (!operands[i]->code || p->dense.k == 0)
            continue;
        SgbView values = sgb_row_major(0, p->dense.b.type, sgb_round_up(operands[i]->columns, 64));
        const int64_t bytes = sgb_times(operands[i]->rows, values.row);
        if (bytes > sgb_spare_bytes(sink) || bytes >> 40)
            return INFINITY;
        values.base = sgb_reserve(sink, bytes);
        detour->codings[detour->count++] = (SgbCoding){*operands[i], values};
        sgb_give_values(&detour->dense, i, values);
        cycles += sgb_support_cycles(sink->device, (double)bytes * (1 + operands[i]->code / 16.0));
    }
    sgb_dense_normalise(&detour->dense);
    const int32_t status = sgb_dense_choose(sink->device, &detour->dense, sink->force,
                                            (uint64_t)sgb_spare_bytes(sink), &detour->choice);
    return status == SGB_OK ? cycles + detour->choice.cycles : INFINITY;
}

void sgb_plan_quantized_gemm(SgbSink *sink, const void *problem) {
    const SgbQuantizedProblem *p = problem;
    SgbQuantizedKernel kernel;
    Detour detour;
    SgbSink after_detour = *sink;
    const double direct = p->dense.k ? choose_fused(sink->device, p, &kernel) : INFINITY;
    if ((p->force < 0 || p->dense.k == 0) && choose_detour(&after_detour, p, &detour) < direct) {
        sink->reserved = after_detour.reserved;
        for (int i = 0; i < detour.count; i++)
            sgb_plan_dequantize(sink, &detour.codings[i]);
        sgb_dense_emit(sink, &detour.dense, &detour.choice);
    } else if (direct < INFINITY) {
        emit_fused(sink, p, &kernel);
    } else {
        sink->status = sgb_fail(
            SGB_ERR_UNCOVERED,
            "%s m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64 " in this format and with this workspace",
            p->force == SGB_ANY_VARIANT ? "no kernel covers" : "what is forced does not cover", p->dense.m,
            p->dense.n, p->dense.k);
    }
}
