#include "ops/binary/binary.h"

#include "ops/dense/costs.h"
#include "ops/quantized/quantized.h"
#include "sgemm_bi/dense.h"

enum { SLOT_PACK, SLOT_UNPACK, SLOT_SUM, SUPPORT_SLOTS };
enum { WGMMA_TERM_BITS = 16, MOST_SPLITS = 256, LINE_BYTES = 8 };

// A term is a bit for mma and 16 bits for wgmma. The costs are estimates that choose well on an H200.
// clang-format off
static const SgbVariant VARIANTS[] = {
    // name                  backend    tile             warps stages blocks
    {"binary_mma_16x32",     SGB_MMA,    16,  32, 2048,  1, 2, 4, 4, .cost = {0.12F, 0.2F, 20, 3500, 1.2F}},
    {"binary_mma_32x32",     SGB_MMA,    32,  32, 1024,  2, 2, 6, 4, .cost = {0.2F, 0.25F, 20, 3500, 1.2F}},
    {"binary_mma_64x64",     SGB_MMA,    64,  64, 1024,  2, 2, 4, 3, .cost = {0.5F, 0.6F, 50, 3600, 1.2F}},
    {"binary_mma_128x128",   SGB_MMA,   128, 128, 1024,  2, 4, 3, 1, .cost = {1.4F, 1.4F, 50, 3600, 1.2F}},
    {"binary_wgmma_128x48",  SGB_WGMMA, 128,  48,   64,  8, 1, 8, 1, .buffers = 2, .cost = {7.0F, 7.0F, 40, 4000, 1.2F}},
    {"binary_wgmma_128x64",  SGB_WGMMA, 128,  64,   64,  8, 1, 7, 1, .buffers = 2, .cost = {8.0F, 8.0F, 40, 4000, 1.2F}},
    {"binary_wgmma_128x112", SGB_WGMMA, 128, 112,   64,  8, 1, 6, 1, .buffers = 2, .cost = {11.0F, 11.0F, 40, 4000, 1.2F}},
    {"binary_wgmma_128x192", SGB_WGMMA, 128, 192,   64,  8, 1, 4, 1, .buffers = 3, .cost = {16.0F, 16.0F, 40, 4000, 1.2F}},
};
// clang-format on

static int shared_bytes(const SgbVariant *v) {
    const int lines = v->tile_m + v->tile_n;
    if (v->backend == SGB_WGMMA)
        return sgb_kernel_shared_bytes(v, SGB_BF16, SGB_NT) + 2 * lines * LINE_BYTES;
    return v->stages * lines * v->tile_k / 8;
}

static bool fits(const SgbVariant *v, const SgbDevice *device) {
    return (v->backend != SGB_WGMMA || sgb_has_wgmma(device)) && shared_bytes(v) <= device->shared_bytes;
}

static int count_slots(void) {
    return SUPPORT_SLOTS + SGB_COUNT(VARIANTS);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const SUPPORT[][2] = {{"pack_signs", "binary/pack_signs.cu"},
                                             {"unpack_signs", "quantized/dequantize.cu"},
                                             {"sum_counts", "binary/sum_counts.cu"}};
    if (slot < SUPPORT_SLOTS) {
        sgb_start_spec(spec, SGB_FAMILY_BINARY, slot, SUPPORT[slot][0], SUPPORT[slot][1]);
        sgb_define(spec, "CODE", SGB_CODE_SIGN);
        return true;
    }
    const SgbVariant *v = &VARIANTS[slot - SUPPORT_SLOTS];
    sgb_start_spec(spec, SGB_FAMILY_BINARY, slot, v->name,
                   v->backend == SGB_WGMMA ? "binary/gemm_wgmma.cu" : "binary/gemm_mma.cu");
    sgb_describe_tile(spec, v, shared_bytes(v));
    sgb_define(spec, "LAYOUT_BITS", 1 << SGB_NT);
    spec->info.tile_k *= v->backend == SGB_WGMMA ? WGMMA_TERM_BITS : 1;
    spec->info.layouts = 1U << SGB_TRANSPOSE_B;
    return fits(v, device);
}

// Integer sums are exact, so these serve the scalar tier's guarantee.
static SgbVariantName name_variant(int index) {
    return index < (int)SGB_COUNT(VARIANTS)
               ? (SgbVariantName){VARIANTS[index].name, sgb_backend_name(VARIANTS[index].backend),
                                  SGB_ANY_TIER}
               : (SgbVariantName){0};
}

static bool has_variant(const SgbDevice *device, int index) {
    return fits(&VARIANTS[index], device);
}

const SgbKernelTable sgb_binary_kernels = {count_slots, describe, name_variant, has_variant};

void sgb_emit_pack_signs(SgbSink *sink, const void *coding, const void *choice) {
    (void)choice;
    const SgbCoding *c = coding;
    const SgbCodingArgs args = {c->matrix, c->values};
    SgbStep step;
    sgb_start_step(&step, SLOT_PACK, &args, sizeof args);
    sgb_spread_over_cells(&step, 1, c->matrix.rows, sgb_ceil_div(c->matrix.columns, 32));
    sgb_emit(sink, SGB_FAMILY_BINARY, &step);
}

void sgb_emit_unpack_signs(SgbSink *sink, const void *coding, const void *choice) {
    (void)choice;
    sgb_emit_decoding(sink, SGB_FAMILY_BINARY, SLOT_UNPACK, coding);
}

// With the reduction cut into at most `splits`.
static SgbTiled candidate(const SgbDevice *device, const SgbBinaryProblem *p, size_t index, int splits) {
    const SgbVariant *v = &VARIANTS[index];
    SgbGemmProblem outputs = p->outputs;
    outputs.k /= v->backend == SGB_WGMMA ? WGMMA_TERM_BITS : 1;
    outputs.segment = sgb_min(sgb_round_up(sgb_ceil_div(outputs.k, splits), v->tile_k), outputs.k);
    return (SgbTiled){device,
                      v,
                      outputs,
                      sgb_stored_codes(&p->x),
                      sgb_stored_codes(&p->w),
                      sgb_tiling(&outputs, v, splits > 1),
                      SUPPORT_SLOTS + (int)index,
                      shared_bytes(v)};
}

// TMA moves whole words, and cannot mask one.
static bool suits_wgmma(const SgbBinaryProblem *p, const SgbTiled *gemm) {
    const SgbGemmProblem *o = &p->outputs;
    return o->k % 32 == 0 && gemm->a.args.alignment == 16 && gemm->b.args.alignment == 16 &&
           !((gemm->a.args.pitch | gemm->b.args.pitch) >> 40) && sgb_max(o->m, o->n) <= SGB_MAX_UNITS &&
           sgb_tma_store(o) == SGB_STORE_COPY;
}

static int64_t partials_bytes(const SgbTiled *gemm) {
    return gemm->tiling.splits > 1 ? sgb_partials_bytes(&gemm->problem) : 0;
}

typedef struct {
    size_t variant;
    int splits;
    int64_t partials_bytes; // at the start of the workspace
} Choice;
SGB_CHOICE(Choice);

int32_t sgb_choose_binary_gemm(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbBinaryProblem *p = problem;
    const SgbGemmProblem *o = &p->outputs;
    Choice *best = choice;
    double least = INFINITY;
    if (o->k == 0)
        return SGB_OK;
    for (size_t i = 0; i < SGB_COUNT(VARIANTS); i++) {
        const bool wgmma = VARIANTS[i].backend == SGB_WGMMA;
        if (!sgb_force_allows(&planner->force, (int)i) || !fits(&VARIANTS[i], planner->device) ||
            (wgmma && p->outputs.k < 32))
            continue;
        for (int splits = 1; splits <= (wgmma ? 1 : MOST_SPLITS); splits *= 2) {
            const SgbTiled gemm = candidate(planner->device, p, i, splits);
            const int64_t bytes = partials_bytes(&gemm);
            if (bytes > sgb_spare_bytes(planner) || gemm.tiling.units > SGB_MAX_UNITS ||
                (wgmma && !suits_wgmma(p, &gemm)))
                break;
            const double cycles = sgb_tiled_cycles(&gemm) +
                                  (bytes ? sgb_support_cycles(planner->device, 2 * (double)bytes) : 0);
            if (cycles < least) {
                least = cycles;
                *best = (Choice){i, splits, bytes};
            }
            if (gemm.tiling.units >= planner->device->multiprocessors)
                break;
        }
    }
    if (least == INFINITY)
        return sgb_uncovered(&planner->force,
                             "m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64 " with this alignment", o->m,
                             o->n, o->k);
    sgb_reserve(planner, best->partials_bytes);
    return SGB_OK;
}

static void emit_sum(SgbSink *sink, const SgbBinaryProblem *p, SgbView partials, int64_t splits) {
    const SgbBinarySumArgs args = {{sgb_epilogue_args(&p->outputs), partials, 1, splits}, p->form};
    SgbStep step;
    sgb_start_step(&step, SLOT_SUM, &args, sizeof args);
    sgb_spread_over_cells(&step, 1, p->outputs.m, p->outputs.n);
    sgb_emit(sink, SGB_FAMILY_BINARY, &step);
}

void sgb_emit_binary_gemm(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    const SgbBinaryProblem *p = problem;
    const SgbGemmProblem *o = &p->outputs;
    if (o->k == 0) {
        emit_sum(sink, p, (SgbView){0}, 0);
        return;
    }
    SgbTiled gemm = candidate(sink->device, p, chosen->variant, chosen->splits);
    struct {
        SgbBinaryForm form;
        int32_t bits;
    } extra = {p->form, (int32_t)o->k};
    if (gemm.tiling.splits > 1) {
        gemm.problem.out = sgb_partials(&gemm.problem, sink->workspace);
        gemm.problem.c = (SgbView){0};
        extra.form = (SgbBinaryForm){.signs = p->form.signs, .integer = true};
    }
    SgbStep step;
    sgb_tiled_step(&step, &gemm, &extra, sizeof extra);
    sgb_emit(sink, SGB_FAMILY_BINARY, &step);
    if (gemm.tiling.splits > 1)
        emit_sum(sink, p, gemm.problem.out, gemm.tiling.splits);
}
