#include "ops/binary/plan.h"

#include "base/error.h"
#include "ops/dense/costs.h"
#include "ops/quantized/plan.h"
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

const SgbFamily sgb_binary_family = {"binary", "SGB_FAMILY_BINARY", count_slots, describe};

int32_t sgb_binary_force(const char *name, int *force) {
    *force = SGB_ANY_VARIANT;
    for (size_t i = 0; name && i < SGB_COUNT(VARIANTS); i++)
        *force = strcmp(name, VARIANTS[i].name) == 0 ? (int)i : *force;
    if (name && *name && *force == SGB_ANY_VARIANT)
        return sgb_fail(SGB_ERR_INVALID_ARG, "force is \"%s\", which is not a 1-bit variant", name);
    return SGB_OK;
}

void sgb_plan_pack_signs(SgbSink *sink, const void *coding) {
    const SgbCoding *c = coding;
    const SgbCodingArgs args = {c->matrix, c->values};
    SgbStep step;
    sgb_start_step(&step, SLOT_PACK, &args, sizeof args);
    sgb_spread_over_cells(&step, 1, c->matrix.rows, sgb_ceil_div(c->matrix.columns, 32));
    sgb_emit(sink, SGB_FAMILY_BINARY, &step);
}

void sgb_plan_unpack_signs(SgbSink *sink, const void *coding) {
    sgb_emit_dequantize(sink, SGB_FAMILY_BINARY, SLOT_UNPACK, coding);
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

// Its variant is NULL if there is none.
static SgbTiled choose(const SgbSink *sink, const SgbBinaryProblem *p) {
    SgbTiled best = {0};
    double least = INFINITY;
    for (size_t i = 0; i < SGB_COUNT(VARIANTS); i++) {
        const bool wgmma = VARIANTS[i].backend == SGB_WGMMA;
        if ((p->force != SGB_ANY_VARIANT && p->force != (int)i) || !fits(&VARIANTS[i], sink->device) ||
            (wgmma && p->outputs.k < 32))
            continue;
        for (int splits = 1; splits <= (wgmma ? 1 : MOST_SPLITS); splits *= 2) {
            const SgbTiled gemm = candidate(sink->device, p, i, splits);
            const int64_t bytes = partials_bytes(&gemm);
            if (bytes > sgb_spare_bytes(sink) || gemm.tiling.units > SGB_MAX_UNITS ||
                (wgmma && !suits_wgmma(p, &gemm)))
                break;
            const double cycles =
                sgb_tiled_cycles(&gemm) + (bytes ? sgb_support_cycles(sink->device, 2 * (double)bytes) : 0);
            if (cycles < least) {
                least = cycles;
                best = gemm;
            }
            if (gemm.tiling.units >= sink->device->multiprocessors)
                break;
        }
    }
    return best;
}

static void emit_sum(SgbSink *sink, const SgbBinaryProblem *p, SgbView partials, int64_t splits) {
    const SgbBinarySumArgs args = {{sgb_epilogue_args(&p->outputs), partials, 1, splits}, p->form};
    SgbStep step;
    sgb_start_step(&step, SLOT_SUM, &args, sizeof args);
    sgb_spread_over_cells(&step, 1, p->outputs.m, p->outputs.n);
    sgb_emit(sink, SGB_FAMILY_BINARY, &step);
}

void sgb_plan_binary_gemm(SgbSink *sink, const void *problem) {
    const SgbBinaryProblem *p = problem;
    const SgbGemmProblem *o = &p->outputs;
    if (o->k == 0) {
        emit_sum(sink, p, (SgbView){0}, 0);
        return;
    }
    SgbTiled gemm = choose(sink, p);
    if (!gemm.variant) {
        sink->status = sgb_fail(
            SGB_ERR_UNCOVERED, "%s m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64 " with this alignment",
            p->force == SGB_ANY_VARIANT ? "no kernel covers" : "what is forced does not cover", o->m, o->n,
            o->k);
        return;
    }
    struct {
        SgbBinaryForm form;
        int32_t bits;
    } extra = {p->form, (int32_t)o->k};
    if (gemm.tiling.splits > 1) {
        gemm.problem.out = sgb_partials(&gemm.problem, sgb_reserve(sink, partials_bytes(&gemm)));
        gemm.problem.c = (SgbView){0};
        extra.form = (SgbBinaryForm){.signs = p->form.signs, .integer = true};
    }
    SgbStep step;
    sgb_tiled_step(&step, &gemm, &extra, sizeof extra);
    sgb_emit(sink, SGB_FAMILY_BINARY, &step);
    if (gemm.tiling.splits > 1)
        emit_sum(sink, p, gemm.problem.out, gemm.tiling.splits);
}
