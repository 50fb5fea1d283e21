// Lays a choice out as kernel launches.
#include "plan/dense_layout.h"

_Static_assert(sizeof(SgbTmaGemmArgs) <= SGB_MAX_ARGS_BYTES, "the largest arguments fit a step");

enum {
    GRID_LIMIT = 65535,
    BAND_ROWS = 2048, // of the output, that tiles which run together span
    OUTPUT_STEPS = 16 // over which an output that is added to is requested into L2
};

static SgbStep *add_step(SgbSteps *steps, int slot, const void *args, size_t size) {
    SgbStep *step = &steps->at[steps->count++];
    memcpy(step->args, args, size);
    step->slot = slot;
    step->grid[0] = step->grid[1] = step->grid[2] = step->block[0] = step->block[1] = step->cluster = 1;
    step->shared_bytes = 0;
    step->map_count = 0;
    return step;
}

// For kernels_src/common/cells.cuh.
static void spread_over_cells(SgbStep *step, int64_t matrices, int64_t rows, int64_t cells) {
    while (step->block[0] < SGB_SUPPORT_THREADS && step->block[0] < cells)
        step->block[0] *= 2;
    while (step->block[0] > 32 && cells < 4096 && sgb_round_up(cells, step->block[0]) - cells >= 32)
        step->block[0] /= 2;
    step->block[1] = SGB_SUPPORT_THREADS / step->block[0];
    step->grid[0] = (uint32_t)sgb_min(sgb_ceil_div(cells, step->block[0]), GRID_LIMIT);
    step->grid[1] = (uint32_t)sgb_min(sgb_ceil_div(rows, step->block[1]), GRID_LIMIT);
    step->grid[2] = (uint32_t)sgb_min(matrices, GRID_LIMIT);
}

static SgbEpilogueArgs epilogue_args(const SgbProblem *p) {
    return (SgbEpilogueArgs){p->out, p->c, p->m, p->n, p->alpha, p->beta, sgb_goes_by_fours(p)};
}

static void add_sum(SgbSteps *steps, const SgbProblem *p, SgbView partials) {
    const SgbSumArgs args = {epilogue_args(p), partials, p->batch, sgb_segment_count(p)};
    spread_over_cells(add_step(steps, SGB_SLOT_SUM_SEGMENTS, &args, sizeof args), p->batch, p->m,
                      sgb_ceil_div(p->n, 4));
}

// Copies the operand to *workspace, and moves both on.
static void add_copy(SgbSteps *steps, SgbStored *operand, uint64_t *workspace) {
    const SgbStored copy = sgb_aligned_copy(operand, *workspace);
    const SgbAlignArgs args = {operand->args,  copy.args.base, copy.args.pitch,
                               copy.row_bytes, copy.rows,      copy.matrices};
    spread_over_cells(add_step(steps, SGB_SLOT_ALIGN_ROWS, &args, sizeof args), copy.matrices, copy.rows,
                      sgb_ceil_div(copy.row_bytes, 16));
    *workspace += (uint64_t)sgb_aligned_copy_bytes(operand);
    *operand = copy;
}

static SgbDivisor divisor(int64_t value) {
    const uint64_t by = (uint64_t)value;
    const uint32_t shift = by > 1 ? 64 - (uint32_t)__builtin_clzll(by - 1) : 0;
    return (SgbDivisor){(uint32_t)by, (uint32_t)((((1ULL << shift) - by) << 32) / by + 1), shift};
}

static SgbTileOrder tile_order(const SgbVariant *v, const SgbTiling *tiling) {
    const int unit_rows = v->tile_m << tiling->paired;
    const int64_t band = sgb_min(tiling->down, sgb_min(BAND_ROWS / unit_rows, 16));
    return (SgbTileOrder){.per_matrix = divisor(tiling->down * tiling->across),
                          .per_band = divisor(band * tiling->across),
                          .band = divisor(band),
                          .last_band = divisor(sgb_max(tiling->down % band, 1)),
                          .splits = divisor(tiling->splits),
                          .full_bands = (uint32_t)(tiling->down / band),
                          .units = (uint32_t)tiling->units};
}

// The main kernel's share of a plan. Its problem writes partial results if segments run side by side.
typedef struct {
    const SgbDevice *device;
    const SgbVariant *variant;
    SgbProblem problem;
    SgbStored a, b;
    SgbTiling tiling;
    SgbGemmArgs args;
    int slot, shared_bytes;
} Product;

static void add_tiled(SgbSteps *steps, const Product *product) {
    const SgbVariant *v = product->variant;
    const SgbDevice *device = product->device;
    SgbStep *step = add_step(steps, product->slot, &product->args, sizeof product->args);
    step->grid[0] = (uint32_t)product->tiling.units;
    step->block[0] = (uint32_t)sgb_variant_threads(v);
    step->shared_bytes = (uint32_t)product->shared_bytes;
    if (device->early_launch) {
        // Blocks that start early crowd onto whichever multiprocessors come free first. Asking for more
        // shared memory holds each one to its share.
        const int64_t share = sgb_ceil_div(product->tiling.units, device->multiprocessors);
        if (share <= v->blocks)
            step->shared_bytes =
                (uint32_t)sgb_max(product->shared_bytes, device->shared_bytes / (share + 1) + 128);
    }
}

static void add_map(SgbStep *step, size_t offset, const SgbStored *rows, int element_bytes, int box_width,
                    int box_rows) {
    const uint64_t pitch = (uint64_t)rows->args.pitch;
    step->maps[step->map_count++] =
        (SgbMapSpec){.offset = offset,
                     .base = rows->args.base,
                     .sizes = {(uint64_t)(rows->row_bytes / element_bytes), (uint64_t)rows->rows,
                               (uint64_t)rows->matrices},
                     .strides = {pitch, rows->matrices > 1 ? (uint64_t)rows->args.batch : pitch},
                     .box = {(uint32_t)box_width, (uint32_t)box_rows},
                     .element_bytes = element_bytes};
}

// The boxes are the atoms of Operand in kernels_src/gemm_wgmma.cu.
static void add_operand_maps(SgbStep *step, size_t offset, const SgbStored *operand, int layout, int extent,
                             int terms, bool shared) {
    if (layout != SGB_K_MAJOR) {
        add_map(step, offset, operand, 2, sgb_power_of_two_in((uint64_t)extent, 64), terms >> shared);
        return;
    }
    if (operand->rows >= extent)
        add_map(step, offset, operand, 2, 64, extent >> shared);
    if (operand->rows % extent)
        add_map(step, offset + offsetof(SgbOperandMaps, edge), operand, 2, 64, (int)(operand->rows % extent));
}

static void add_output_map(SgbStep *step, const Product *product) {
    const SgbProblem *p = &product->problem;
    const int size = sgb_type_size(p->out.type);
    const SgbStored rows = {{p->out.base, p->m > 1 ? p->out.row : p->n * size, p->out.batch, 16},
                            p->batch * product->tiling.splits,
                            p->m,
                            p->n * size};
    add_map(step, offsetof(SgbTmaGemmArgs, out_map), &rows, size,
            sgb_power_of_two_in((uint64_t)product->variant->tile_n, 128 / size), 16);
}

static void add_persistent(SgbSteps *steps, const Product *product) {
    const SgbVariant *v = product->variant;
    const SgbProblem *p = &product->problem;
    const int paired = product->tiling.paired, cluster = 1 + paired;
    SgbTmaGemmArgs args = {.gemm = product->args,
                           .paired = paired,
                           .layouts = sgb_dense_layouts(p),
                           .store = sgb_tma_store(p),
                           .a_rows = v->tile_m};
    // With few rows the same shared memory holds more, smaller stages.
    if (v->tile_m == 64 && p->a_layout == SGB_K_MAJOR)
        args.a_rows = (int32_t)sgb_min(64, sgb_round_up(p->m, 8));
    args.stages =
        (int32_t)sgb_min(v->stages * (v->tile_m + v->tile_n) / (args.a_rows + v->tile_n), SGB_TMA_MAX_STAGES);
    args.output_steps = args.store == SGB_STORE_ADD ? OUTPUT_STEPS : 0;

    SgbStep *step = add_step(steps, product->slot, &args, sizeof args);
    const int64_t places = sgb_max(product->device->multiprocessors / cluster, 1) *
                           sgb_resident_blocks(product->device, v, product->shared_bytes);
    step->grid[0] = (uint32_t)(sgb_min(product->tiling.units, places) * cluster);
    step->block[0] = (uint32_t)sgb_variant_threads(v);
    step->cluster = (uint32_t)cluster;
    step->shared_bytes = (uint32_t)product->shared_bytes;
    add_operand_maps(step, offsetof(SgbTmaGemmArgs, a_maps), &product->a, p->a_layout, v->tile_m, v->tile_k,
                     false);
    add_operand_maps(step, offsetof(SgbTmaGemmArgs, b_maps), &product->b, p->b_layout, v->tile_n, v->tile_k,
                     paired);
    if (args.store != SGB_STORE_GENERAL)
        add_output_map(step, product);
}

void sgb_dense_steps(const SgbDevice *device, const SgbProblem *p, const SgbChoice *choice,
                     uint64_t workspace, SgbSteps *steps) {
    const SgbVariant *v = choice->variant;
    steps->count = 0;
    if (!v) {
        if (!sgb_writes_nothing(p))
            add_sum(steps, p, (SgbView){0});
        return;
    }
    Product product = {device,
                       v,
                       *p,
                       sgb_stored_a(p),
                       sgb_stored_b(p),
                       sgb_tiling(p, v, choice->side_by_side),
                       .slot = sgb_dense_slot(v, p->b.type, sgb_dense_layouts(p)),
                       .shared_bytes = sgb_kernel_shared_bytes(v, p->b.type, sgb_dense_layouts(p))};
    workspace += -workspace % SGB_WORKSPACE_ALIGNMENT;
    if (choice->copies_a)
        add_copy(steps, &product.a, &workspace);
    if (choice->copies_b)
        add_copy(steps, &product.b, &workspace);
    if (choice->side_by_side) {
        product.problem.out = sgb_partials(p, workspace);
        product.problem.c = (SgbView){0};
        product.problem.alpha = 1.0F;
    }
    product.args = (SgbGemmArgs){product.a.args,
                                 product.b.args,
                                 epilogue_args(&product.problem),
                                 tile_order(v, &product.tiling),
                                 p->k,
                                 p->segment,
                                 choice->side_by_side ? 1 : (int32_t)sgb_segment_count(p),
                                 p->b.type};
    if (v->family == SGB_WGMMA)
        add_persistent(steps, &product);
    else
        add_tiled(steps, &product);
    if (choice->side_by_side)
        add_sum(steps, p, product.problem.out);
}
