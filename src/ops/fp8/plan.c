// Plans an FP8 product: tiles of the GEMM, or for few rows a projection.
#include "ops/fp8/fp8.h"

enum { TILE_CYCLES = 3500 }; // besides a tile's steps

typedef struct {
    SgbFp8ProjectChoice own; // which for tiles has only the variant and the activations
    uint64_t padded;         // the weights, in the workspace
} Choice;
SGB_CHOICE(Choice);

static bool needs_padding(const SgbFp8Problem *p) {
    return p->input.to.k && (p->gemm.weights | (uint64_t)p->input.to.k) % 16;
}

static bool stores_eights(const SgbFp8GemmArgs *gemm) {
    return gemm->out.type != SGB_TYPE_F32 && gemm->layer.n % 8 == 0 &&
           (gemm->out.base | (uint64_t)gemm->out.row) % 16 == 0;
}

static bool suits_projection(const SgbFp8Problem *p) {
    const SgbFp8GemmArgs *gemm = &p->gemm;
    return !gemm->groups.offsets && gemm->parts == 1 && p->input.to.k && !needs_padding(p) &&
           stores_eights(gemm) && gemm->out.row == 2L * gemm->layer.n &&
           (!p->input.from.x || p->input.from.type == gemm->out.type) &&
           p->input.to.rows <= UINT16_MAX * SGB_PROJECTED_ROWS;
}

static SgbFp8Projections as_projection(const SgbFp8Problem *p) {
    SgbFp8Projections own = {p->input,
                             {p->input.from,
                              {{p->gemm.out.base, p->gemm.weights, 0, p->gemm.layer.n}},
                              .activation = SGB_NOT_GATED},
                             {.layers = {p->gemm.layer}}};
    own.args.norm.type = p->gemm.out.type;
    return own;
}

// Each band of each group starts a unit of its own. With `ragged` of 2 these are the most units that there
// can be, and with 1 a group's last is taken to be half full.
static int64_t count_units(const SgbFp8Problem *p, const SgbFp8Variant *v, int ragged) {
    const int64_t rows = p->input.to.rows, groups = sgb_min(p->gemm.groups.count, rows);
    const int64_t down = sgb_max(sgb_ceil_div(rows, v->rows) + groups * ragged / 2, groups);
    return sgb_times(down, p->gemm.parts * sgb_ceil_div(p->gemm.layer.n, v->tile.tile));
}

static double cycles_of(const SgbDevice *device, const SgbFp8Problem *p, const SgbFp8Variant *v) {
    const int64_t waves = sgb_ceil_div(count_units(p, v, 1), device->multiprocessors);
    return (double)waves * ((double)p->gemm.layer.blocks * v->cycles + TILE_CYCLES);
}

static bool choose_tiles(const SgbPlanner *planner, const SgbFp8Problem *p, Choice *chosen) {
    double least = INFINITY;
    for (int i = 0; i < sgb_fp8_variant_count; i++) {
        const SgbFp8Variant *v = &sgb_fp8_variants[i];
        if (!v->rows || !sgb_fp8_allows(planner, i) || count_units(p, v, 2) > SGB_MAX_UNITS)
            continue;
        const double cycles = cycles_of(planner->device, p, v);
        if (cycles < least)
            least = cycles, *chosen = (Choice){{i}};
    }
    return least < INFINITY;
}

// A projection's tiles are narrower, and so keep more of the GPU busy.
static bool are_too_few(const SgbDevice *device, const SgbFp8Problem *p, const Choice *tiles) {
    return p->input.to.rows <= SGB_PROJECTED_ROWS ||
           2 * count_units(p, &sgb_fp8_variants[tiles->own.variant], 1) <= device->multiprocessors;
}

int32_t sgb_choose_fp8_product(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbFp8Problem *p = problem;
    const SgbFp8Projections projection = as_projection(p);
    Choice *chosen = choice;
    SGB_TRY(sgb_choose_fp8_encode(planner, &p->input, NULL));
    const bool has_tiles = choose_tiles(planner, p, chosen);
    if (suits_projection(p) && sgb_fp8_projection_variant(planner, &projection.args) >= 0 &&
        (!has_tiles || are_too_few(planner->device, p, chosen)))
        return sgb_choose_fp8_project(planner, &projection, &chosen->own);
    if (!has_tiles)
        return sgb_uncovered(&planner->force,
                             "m = %" PRId32 ", n = %" PRId32 ", k = %" PRId32 " in this layout",
                             p->input.to.rows, p->gemm.layer.n, p->input.to.k);
    if (p->input.from.x)
        chosen->own.activations = sgb_reserve(planner, sgb_activation_bytes(&p->input.to));
    if (needs_padding(p))
        chosen->padded = sgb_reserve(
            planner, sgb_times(sgb_fp8_matrices(&p->gemm) * p->gemm.layer.n, sgb_code_pitch(p->input.to.k)));
    return SGB_OK;
}

static void emit_padding(SgbSink *sink, SgbFp8GemmArgs *gemm, uint64_t to) {
    const SgbPaddingArgs args = {to, gemm->weights, sgb_fp8_matrices(gemm) * gemm->layer.n, gemm->a.k};
    SgbStep step;
    sgb_start_step(&step, SGB_FP8_PAD_SLOT, &args, sizeof args);
    sgb_spread_over_cells(&step, 1, args.rows, sgb_code_pitch(args.k) / 8);
    sgb_emit(sink, SGB_FAMILY_FP8, &step);
    gemm->weights = to;
}

static void start_wgmma(SgbStep *step, const SgbFp8GemmArgs *gemm, const SgbFp8Variant *v) {
    const uint64_t k = (uint64_t)gemm->a.k, pitch = (uint64_t)sgb_code_pitch(gemm->a.k),
                   n = (uint64_t)gemm->layer.n;
    sgb_start_step(step, 0, &(SgbTmaFp8GemmArgs){.gemm = *gemm}, sizeof(SgbTmaFp8GemmArgs));
    step->shared_bytes =
        (uint32_t)(sgb_fp8_stages_at(v->stages, v->rows) +
                   v->stages * SGB_FP8_BLOCK * (v->rows + v->tile.tile) +
                   (sgb_fp8_threads(v) - 128) / 32 * (SGB_FP8_BUFFER_BYTES + SGB_FP8_TILE_BYTES));
    step->map_count = k ? 2 : 0;
    step->maps[0] = (SgbMapSpec){offsetof(SgbTmaFp8GemmArgs, a),
                                 gemm->a.codes,
                                 2,
                                 1,
                                 {k, (uint64_t)gemm->a.rows},
                                 {pitch},
                                 {SGB_FP8_BLOCK, (uint32_t)sgb_min(gemm->a.rows, v->rows)}};
    step->maps[1] = (SgbMapSpec){offsetof(SgbTmaFp8GemmArgs, weights),
                                 gemm->weights,
                                 3,
                                 1,
                                 {k, n, (uint64_t)sgb_fp8_matrices(gemm)},
                                 {pitch, pitch * n},
                                 {SGB_FP8_BLOCK, (uint32_t)v->tile.tile / 2, 1}};
}

void sgb_emit_fp8_product(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    const SgbFp8Variant *v = &sgb_fp8_variants[chosen->own.variant];
    SgbFp8Problem p = *(const SgbFp8Problem *)problem;
    SgbStep step;
    if (!v->rows) {
        const SgbFp8Projections projection = as_projection(&p);
        sgb_emit_fp8_project(sink, &projection, &chosen->own);
        return;
    }
    if (p.input.from.x) {
        sgb_place_activations(&p.input.to, sink->workspace + chosen->own.activations);
        sgb_emit_fp8_encode(sink, &p.input, NULL);
    }
    p.gemm.a = p.input.to, p.gemm.by_eights = stores_eights(&p.gemm);
    if (needs_padding(&p))
        emit_padding(sink, &p.gemm, sink->workspace + chosen->padded);
    int64_t units = count_units(&p, v, 2);
    if (v->tile.wgmma) {
        start_wgmma(&step, &p.gemm, v);
        units = sgb_min(units, sink->device->multiprocessors);
    } else {
        sgb_start_step(&step, 0, &p.gemm, sizeof p.gemm);
        step.shared_bytes = (uint32_t)(2 * SGB_FP8_BLOCK * (v->rows + v->tile.tile));
    }
    step.slot = SGB_FP8_VARIANT_SLOTS + 2 * chosen->own.variant;
    step.block[0] = (uint32_t)sgb_fp8_threads(v);
    step.grid[0] = (uint32_t)units;
    sgb_emit(sink, SGB_FAMILY_FP8, &step);
}
