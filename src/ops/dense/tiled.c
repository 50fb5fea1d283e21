#include "ops/dense/tiled.h"

_Static_assert(sizeof(SgbTmaGemmArgs) + 64 <= SGB_MAX_ARGS_BYTES,
               "the largest arguments and their extras fit a step");

enum {
    BAND_ROWS = 2048,               // of the output, that tiles which run together span
    OUTPUT_STEPS = 16,              // over which an output that is added to is requested into L2
    LEAST_STREAMED_BYTES = 16 << 20 // a smaller B may stay in L2 until the next call
};

SgbEpilogueArgs sgb_epilogue_args(const SgbGemmProblem *p) {
    return (SgbEpilogueArgs){p->out, sgb_addend(p), p->m, p->n, p->alpha, p->beta, sgb_goes_by_fours(p)};
}

static SgbTileOrder tile_order(const SgbVariant *v, const SgbTiling *tiling) {
    const int unit_rows = v->tile_m << tiling->paired;
    const int64_t band = sgb_min(tiling->down, sgb_min(BAND_ROWS / unit_rows, 16));
    return (SgbTileOrder){.per_matrix = sgb_divisor(tiling->down * tiling->across),
                          .per_band = sgb_divisor(band * tiling->across),
                          .band = sgb_divisor(band),
                          .last_band = sgb_divisor(sgb_max(tiling->down % band, 1)),
                          .splits = sgb_divisor(tiling->splits),
                          .full_bands = (uint32_t)(tiling->down / band),
                          .units = (uint32_t)tiling->units};
}

static SgbGemmArgs gemm_args(const SgbTiled *gemm) {
    const SgbGemmProblem *p = &gemm->problem;
    return (SgbGemmArgs){gemm->a.args,
                         gemm->b.args,
                         sgb_epilogue_args(p),
                         tile_order(gemm->variant, &gemm->tiling),
                         p->k,
                         p->segment,
                         gemm->tiling.splits > 1 ? 1 : (int32_t)sgb_segment_count(p),
                         p->b.type,
                         p->continues ? p->c : (SgbView){0}};
}

void sgb_start_blocks(SgbStep *step, const SgbTiled *gemm) {
    const SgbVariant *v = gemm->variant;
    const SgbDevice *device = gemm->device;
    const SgbGemmArgs args = gemm_args(gemm);
    sgb_start_step(step, gemm->slot, &args, sizeof args);
    step->grid[0] = (uint32_t)gemm->tiling.units;
    step->block[0] = (uint32_t)sgb_variant_threads(v);
    step->shared_bytes = (uint32_t)gemm->shared_bytes;
    if (device->pdl) {
        // Under PDL, blocks crowd onto whichever multiprocessors come free first. Asking for more
        // shared memory holds each one to its share.
        const int64_t share = sgb_ceil_div(gemm->tiling.units, device->multiprocessors);
        if (share <= v->blocks)
            step->shared_bytes =
                (uint32_t)sgb_max(gemm->shared_bytes, device->shared_bytes / (share + 1) + 128);
    }
}

void sgb_add_map(SgbStep *step, size_t offset, const SgbStored *rows, int element_bytes, int box_width,
                 int box_rows) {
    const uint64_t pitch = (uint64_t)rows->args.pitch;
    step->maps[step->map_count++] =
        (SgbMapSpec){.offset = offset,
                     .base = rows->args.base,
                     .rank = 3,
                     .sizes = {(uint64_t)(rows->row_bytes / element_bytes), (uint64_t)rows->rows,
                               (uint64_t)rows->matrices},
                     .strides = {pitch, rows->matrices > 1 ? (uint64_t)rows->args.batch : pitch},
                     .box = {(uint32_t)box_width, (uint32_t)box_rows, 1},
                     .element_bytes = element_bytes};
}

// The boxes are the atoms of Operand in kernels_src/dense/persistent.cuh.
static void add_operand_maps(SgbStep *step, size_t offset, const SgbStored *operand, int layout, int extent,
                             int terms, bool shared) {
    if (layout != SGB_K_MAJOR) {
        sgb_add_map(step, offset, operand, 2, sgb_power_of_two_in((uint64_t)extent, 64), terms >> shared);
        return;
    }
    if (operand->rows >= extent)
        sgb_add_map(step, offset, operand, 2, 64, extent >> shared);
    if (operand->rows % extent)
        sgb_add_map(step, offset + offsetof(SgbOperandMaps, edge), operand, 2, 64,
                    (int)(operand->rows % extent));
}

void sgb_add_output_map(SgbStep *step, const SgbTiled *gemm) {
    const SgbGemmProblem *p = &gemm->problem;
    const int size = sgb_type_size(p->out.type);
    const SgbStored rows = {{p->out.base, p->m > 1 ? p->out.row : p->n * size, p->out.batch, 16},
                            p->batch * gemm->tiling.splits,
                            p->m,
                            p->n * size};
    sgb_add_map(step, offsetof(SgbTmaGemmArgs, out_map), &rows, size,
                sgb_power_of_two_in((uint64_t)gemm->variant->tile_n, 128 / size), 16);
}

void sgb_start_persistent(SgbStep *step, const SgbTiled *gemm, int a_rows) {
    const SgbVariant *v = gemm->variant;
    const SgbGemmProblem *p = &gemm->problem;
    const int paired = gemm->tiling.paired, cluster = 1 + paired;
    SgbTmaGemmArgs args = {.gemm = gemm_args(gemm),
                           .paired = paired,
                           .layouts = sgb_dense_layouts(p),
                           .store = sgb_tma_store(p),
                           .a_rows = a_rows};
    args.stages =
        (int32_t)sgb_min(v->stages * (v->tile_m + v->tile_n) / (args.a_rows + v->tile_n), SGB_TMA_MAX_STAGES);
    args.streams =
        gemm->tiling.down == 1 && gemm->b.matrices * gemm->b.rows * gemm->b.row_bytes >= LEAST_STREAMED_BYTES;
    args.output_steps = args.store == SGB_STORE_ADD ? OUTPUT_STEPS : 0;

    sgb_start_step(step, gemm->slot, &args, sizeof args);
    const int64_t places = sgb_max(gemm->device->multiprocessors / cluster, 1) *
                           sgb_occupancy(gemm->device, v, gemm->shared_bytes);
    step->grid[0] = (uint32_t)(sgb_min(gemm->tiling.units, places) * cluster);
    step->block[0] = (uint32_t)sgb_variant_threads(v);
    step->cluster = (uint32_t)cluster;
    step->shared_bytes = (uint32_t)gemm->shared_bytes;
}

static void start_with_maps(SgbStep *step, const SgbTiled *gemm) {
    const SgbVariant *v = gemm->variant;
    const SgbGemmProblem *p = &gemm->problem;
    // With few rows the same shared memory holds more, smaller stages.
    const bool shrinks = v->tile_m == 64 && p->a_layout == SGB_K_MAJOR;
    sgb_start_persistent(step, gemm, shrinks ? (int)sgb_min(64, sgb_round_up(p->m, 8)) : v->tile_m);
    add_operand_maps(step, offsetof(SgbTmaGemmArgs, a_maps), &gemm->a, p->a_layout, v->tile_m, v->tile_k,
                     false);
    add_operand_maps(step, offsetof(SgbTmaGemmArgs, b_maps), &gemm->b, p->b_layout, v->tile_n, v->tile_k,
                     gemm->tiling.paired);
    if (sgb_tma_store(p) != SGB_STORE_GENERAL)
        sgb_add_output_map(step, gemm);
}

void sgb_tiled_step(SgbStep *step, const SgbTiled *gemm, const void *extra, size_t extra_bytes) {
    const bool persistent = gemm->variant->backend == SGB_WGMMA;
    (persistent ? start_with_maps : sgb_start_blocks)(step, gemm);
    if (extra_bytes)
        memcpy(step->args + (persistent ? sizeof(SgbTmaGemmArgs) : sizeof(SgbGemmArgs)), extra, extra_bytes);
}

void sgb_describe_tile(SgbKernelSpec *spec, const SgbVariant *v, int shared_bytes) {
    SgbKernelInfo *info = &spec->info;
    sgb_name_variant(spec, v->name, sgb_backend_name(v->backend));
    info->role = SGB_KERNEL_PRODUCT;
    info->tier = sgb_variant_tier(v);
    info->tile_m = v->tile_m;
    info->tile_n = v->tile_n;
    info->tile_k = v->tile_k;
    info->stages = v->stages;
    info->threads = sgb_variant_threads(v);
    info->shared_bytes = shared_bytes;
    sgb_define(spec, "TILE_M", v->tile_m);
    sgb_define(spec, "TILE_N", v->tile_n);
    sgb_define(spec, "TILE_K", v->tile_k);
    sgb_define(spec, "WARPS_M", v->warps_m);
    sgb_define(spec, "WARPS_N", v->warps_n);
    sgb_define(spec, "STAGES", v->stages);
    sgb_define(spec, "BLOCKS", v->blocks);
    sgb_define(spec, "SHARED_BYTES", shared_bytes);
    sgb_define(spec, "BUFFERS", v->buffers);
    sgb_define(spec, "WIDEN", (v->traits & SGB_WIDEN) != 0);
    sgb_define(spec, "SPREAD", (v->traits & SGB_SPREAD) != 0);
    sgb_define(spec, "ANY_STORE", (v->traits & SGB_ANY_STORE) != 0);
    sgb_define(spec, "PING_PONG", (v->traits & SGB_PING_PONG) != 0);
}
