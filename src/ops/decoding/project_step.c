// Lays out a launch of the fused projections: its tiles, its shared memory and its tensor maps.
#include "ops/decoding/decoding.h"

void sgb_describe_projections(SgbKernelSpec *spec, const SgbProjectVariant *v, int term_bytes) {
    sgb_name_variant(spec, v->name, v->wgmma ? "wgmma" : "mma");
    sgb_define(spec, "WGMMA_BACKEND", v->wgmma);
    sgb_define(spec, "TERM_BYTES", term_bytes);
    sgb_define(spec, "TILE_N", spec->info.tile_n = v->tile);
    sgb_define(spec, "TILE_K", spec->info.tile_k = v->step);
}

// Numbers the tiles through the layers. The second of a gate lies in the first one's.
static int number_tiles(SgbProjectArgs *args, const SgbProjectVariant *v) {
    const bool gated = args->activation != SGB_NOT_GATED;
    int tiles = 0;
    for (int i = 0; i < SGB_MOST_LAYERS; i++) {
        args->layers[i].first_tile = tiles;
        tiles += gated && i ? 0 : (int)sgb_ceil_div(args->layers[i].n, v->tile >> gated);
    }
    return tiles;
}

int64_t sgb_norm_weight_bytes(const SgbRowArgs *norm) {
    return norm->weight ? norm->length * sgb_type_size(norm->parameter_type) : 0;
}

// A chain takes as long as 24 columns, and x comes from L2.
int64_t sgb_projections_cost(const SgbDevice *device, SgbProjectArgs args, const SgbProjectVariant *v) {
    const int64_t blocks =
        number_tiles(&args, v) * sgb_most_in_use(&args) * sgb_ceil_div(args.norm.rows, SGB_PROJECTED_ROWS);
    const int64_t each = sgb_max(v->tile, 24) + sgb_min(args.norm.rows, SGB_PROJECTED_ROWS) / 4;
    return sgb_ceil_div(blocks, device->multiprocessors) * (each + 1);
}

int64_t sgb_resident_bytes(const SgbProjectVariant *v, const SgbRowArgs *x) {
    return 2 * sgb_round_up(x->length, v->step) + sgb_norm_weight_bytes(x);
}

// Gives the bytes of shared memory. Small weights leave room for the next kernel's, which then load early.
static int64_t lay_out(const SgbDevice *device, const SgbProjectLayout *layout, SgbProjectArgs *args) {
    const SgbProjectVariant *v = layout->variant;
    const int64_t steps = sgb_ceil_div(args->norm.length, v->step);
    const int64_t resident = args->routing.indices ? SGB_CHOSEN_BYTES : layout->resident_bytes;
    args->x_rows =
        layout->resident_bytes ? 0 : (int32_t)sgb_round_up(sgb_min(args->norm.rows, SGB_PROJECTED_ROWS), 8);
    args->stages_at = (int32_t)sgb_round_up(SGB_RESIDENT_AT + resident, 1024);
    const int64_t stage =
        (int64_t)layout->term_bytes * v->step * (args->x_rows + v->tile) + layout->scale_bytes;
    const int64_t needed =
        sgb_max(sgb_ceil_div(args->tiles * sgb_most_in_use(args), device->multiprocessors) * steps, 2);
    const int64_t room = device->shared_bytes - args->stages_at;
    args->stages = (int32_t)sgb_min(sgb_min(sgb_max(room / stage, 2), needed), SGB_MOST_PROJECT_STAGES);
    args->refills = args->stages < needed;
    return args->stages_at + args->stages * stage;
}

typedef struct {
    int64_t rows, k, box_rows;
} Matrix;

static void add_map(SgbStep *step, size_t offset, uint64_t base, int size, Matrix matrix) {
    step->maps[step->map_count++] = (SgbMapSpec){offset,
                                                 base,
                                                 2,
                                                 size,
                                                 {(uint64_t)matrix.k, (uint64_t)matrix.rows},
                                                 {(uint64_t)(size * matrix.k)},
                                                 {128U / size, (uint32_t)matrix.box_rows}};
}

void sgb_start_projections(SgbStep *step, const SgbDevice *device, const SgbProjectLayout *layout,
                           SgbTmaProjectArgs *all) {
    const SgbProjectVariant *v = layout->variant;
    SgbProjectArgs *args = &all->args;
    const SgbRowArgs *x = &args->norm;
    args->tiles = number_tiles(args, v);
    const bool gated = args->activation != SGB_NOT_GATED;
    const int64_t tiles = args->tiles * sgb_most_in_use(args), room = device->multiprocessors;
    const int64_t shared_bytes = lay_out(device, layout, args);
    sgb_start_step(step, 0, all, sizeof *all);
    step->block[0] = SGB_PROJECTING_THREADS;
    step->grid[0] = (uint32_t)(args->routing.indices ? sgb_min(tiles, room)
                                                     : sgb_ceil_div(tiles, sgb_ceil_div(tiles, room)));
    step->grid[1] = (uint32_t)sgb_ceil_div(x->rows, SGB_PROJECTED_ROWS);
    step->shared_bytes = (uint32_t)shared_bytes;
    if (v->wgmma && args->x_rows)
        add_map(step, offsetof(SgbTmaProjectArgs, x), x->x, layout->term_bytes,
                (Matrix){sgb_rows_of_x(args), x->length, sgb_min(x->rows, SGB_PROJECTED_ROWS)});
    for (size_t i = 0; v->wgmma && i < SGB_MOST_LAYERS; i++)
        if (args->layers[i].n)
            add_map(step, offsetof(SgbTmaProjectArgs, weights) + i * sizeof(SgbTensorMap),
                    args->layers[i].weight, layout->term_bytes,
                    (Matrix){(args->routing.experts - 1L) * args->routing.pitch + args->layers[i].n,
                             x->length, v->tile >> gated});
}
