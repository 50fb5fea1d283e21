// Picks the kernels of contract 2's attention, and launches them.
#include "ops/attention/online_kernels.h"

enum { MOST_PARTIAL_BYTES = 128 << 20, MOST_SPLITS = 65535 }; // under split-K
_Static_assert(sizeof(SgbTmaOnlineArgs) <= SGB_MAX_ARGS_BYTES, "a step holds them");

// With offsets in the workspace.
typedef struct {
    const SgbOnlineVariant *variant;
    SgbHeadsView mask_ranges;
    int64_t mask_rows;
    uint64_t facts, partials;
    int32_t splits; // 0 without split-K
} Choice;
SGB_CHOICE(Choice);

// wgmma's dq takes one head at a time, and the other kernels the rows of a KV head.
static int64_t count_tiles(const SgbOnlineArgs *args, const SgbOnlineVariant *v, SgbOnlinePass pass) {
    const int64_t group = v->wgmma && pass == SGB_ONLINE_DQ ? 1 : args->group.value;
    const int64_t rows = pass == SGB_ONLINE_DKV ? args->keys : args->queries * group;
    return args->batch * (args->heads / group) * sgb_ceil_div(rows, 16 * v->tilings[pass].warps);
}

// Of a tensor of queries or of keys: its rows, heads and entries.
static void find_sizes(const SgbOnlineArgs *args, bool of_keys, int64_t sizes[3]) {
    const bool paged = of_keys && args->block_table,
               packed = of_keys ? args->cu_seqlens_k : args->cu_seqlens_q;
    sizes[0] = paged     ? (int32_t)args->page_size.value
               : of_keys ? (packed ? args->total_keys : args->keys)
               : packed  ? args->total_queries
                         : args->queries;
    sizes[1] = of_keys ? args->num_kv_heads : args->heads;
    sizes[2] = paged ? args->pages : packed ? 1 : args->batch;
}

// False if TMA cannot describe the tensor, which includes an empty one.
static bool describe_map(const SgbOnlineArgs *args, int tensor, int step, SgbMapSpec *map) {
    const SgbHeadsView *const views[] = {&args->q, &args->k, &args->v, &args->dout}, *view = views[tensor];
    const int64_t strides[] = {view->row, view->head, view->batch};
    int64_t sizes[3];
    bool fits = view->base;
    find_sizes(args, tensor == 1 || tensor == 2, sizes);
    *map = (SgbMapSpec){(size_t)tensor * sizeof(SgbTensorMap),
                        view->base,
                        4,
                        2,
                        {(uint64_t)(tensor < 2 ? args->head_dim : args->v_head_dim)},
                        .box = {64, (uint32_t)sgb_min(step, 64), 1, 1}};
    for (int i = 0; i < 3; i++) {
        map->sizes[1 + i] = (uint64_t)sizes[i];
        map->strides[i] = sizes[i] > 1 ? (uint64_t)strides[i] : 16;
        fits = fits && sizes[i] > 0 && map->strides[i] && map->strides[i] >> 40 == 0;
    }
    return fits && map->sizes[0] > 0;
}

static bool suits_wgmma(const SgbDevice *device, const SgbOnlineArgs *args, bool backward) {
    SgbMapSpec map;
    bool suits = sgb_has_wgmma(device) && args->aligned && !args->mask.base && !sgb_changes_scores(args) &&
                 !(sgb_to_bits(args->dropout) << 1) && !args->first_positions &&
                 !(args->block_table && (args->key_starts || args->page_size.value % 128));
    for (int tensor = !backward; tensor < 3 + backward; tensor++)
        suits = suits && describe_map(args, tensor, 64, &map);
    return suits;
}

// The most segments that the keys of one tile can touch.
static int64_t count_segments(const SgbOnlineArgs *args) {
    const int64_t span = sgb_min(args->keys, (int64_t)args->window + args->lookahead + args->queries);
    const bool start_anywhere = span < args->keys || args->mask.base || args->first_positions;
    return sgb_ceil_div(span + (start_anywhere ? SGB_ONLINE_SEGMENT - 1 : 0), SGB_ONLINE_SEGMENT);
}

static void choose_splits(SgbPlanner *planner, const SgbOnlineArgs *args, Choice *choice) {
    const int64_t segments = count_segments(args);
    const int64_t bytes = sgb_times(sgb_online_rows(args), segments * (args->v_head_dim + 2) * 4);
    const bool decodes = (int64_t)args->queries * args->group.value <= 16;
    const bool leaves_room =
        count_tiles(args, choice->variant, SGB_ONLINE_FORWARD) < 2 * planner->device->multiprocessors;
    if ((decodes || leaves_room) && args->keys > SGB_ONLINE_SEGMENT && segments <= MOST_SPLITS && bytes > 0 &&
        bytes <= sgb_min(sgb_spare_bytes(planner), MOST_PARTIAL_BYTES)) {
        choice->splits = (int32_t)segments;
        choice->partials = sgb_reserve(planner, bytes);
    }
}

// Of the totals of wgmma's widest forward pass, which has no room for them in shared memory.
static int64_t total_bytes(const SgbDevice *device, const SgbOnlineArgs *args) {
    const bool needed =
        sgb_max(args->head_dim, args->v_head_dim) > SGB_ONLINE_SLICE && args->keys > SGB_ONLINE_SEGMENT;
    return needed ? device->multiprocessors * (int64_t)(128 * 256 * sizeof(float)) : 0;
}

// Takes the narrowest variant that holds a row. A wider one will do if its blocks have as many keys.
int32_t sgb_choose_online(SgbPlanner *planner, const SgbOnlineArgs *args, bool backward, void *choice) {
    const int width = (int)sgb_max(args->head_dim, args->v_head_dim);
    Choice *chosen = choice;
    *chosen = (Choice){0};
    // A few rows on a long cache want split-K, which wgmma's kernel lacks.
    const bool few_rows =
        !backward && !planner->force.variants && (int64_t)args->queries * args->group.value <= 32;
    const int64_t totals = backward ? 0 : total_bytes(planner->device, args);
    const bool wgmma = !few_rows && (planner->force.variants || totals <= sgb_spare_bytes(planner)) &&
                       suits_wgmma(planner->device, args, backward);
    for (const SgbOnlineVariant *v = sgb_online_variants; v->name && !chosen->variant; v++)
        if ((v->tier == SGB_TIER_TENSOR) == args->on_tensor_cores && v->head_dim >= width &&
            (wgmma || !v->wgmma) && sgb_online_block(v->head_dim) == sgb_online_block(width) &&
            sgb_force_allows(&planner->force, SGB_FIRST_ONLINE_VARIANT + (int)(v - sgb_online_variants)))
            chosen->variant = v;
    if (!chosen->variant)
        return sgb_uncovered(&planner->force, "this attention of contract 2, with a head_dim of %d", width);
    chosen->mask_rows = sgb_lay_out_mask_ranges(args, &chosen->mask_ranges);
    chosen->mask_ranges.base = sgb_reserve(planner, chosen->mask_rows * (int64_t)sizeof(SgbVisible));
    if (backward)
        chosen->facts = sgb_reserve(planner, sgb_online_rows(args) * (int64_t)sizeof(SgbQueryFacts));
    else if (chosen->variant->wgmma)
        chosen->partials = sgb_reserve(planner, totals);
    else
        choose_splits(planner, args, chosen);
    return SGB_OK;
}

static void emit_rows(SgbSink *sink, SgbOnlineArgs *args, int job, int64_t rows) {
    SgbStep step;
    if (rows == 0)
        return;
    args->job = job;
    sgb_start_step(&step, SGB_ONLINE_ROWS_SLOT, args, sizeof *args);
    step.support = true;
    step.block[0] = 32 * SGB_ONLINE_ROW_WARPS;
    step.grid[0] = (uint32_t)sgb_ceil_div(rows, SGB_ONLINE_ROW_WARPS);
    sgb_emit(sink, SGB_FAMILY_ATTENTION, &step);
}

static void emit_tiles(SgbSink *sink, const SgbOnlineArgs *args, const SgbOnlineVariant *v,
                       SgbOnlinePass pass) {
    const int64_t columns = pass == SGB_ONLINE_FORWARD ? args->v_head_dim
                            : pass == SGB_ONLINE_DQ    ? args->head_dim
                                                       : sgb_max(args->head_dim, args->v_head_dim);
    SgbStep step;
    const int slot = sgb_online_slot(v, pass, args->type);
    const int64_t tiles = count_tiles(args, v, pass);
    const bool forward = pass == SGB_ONLINE_FORWARD;
    if (v->wgmma)
        sgb_start_step(&step, slot, &(SgbTmaOnlineArgs){.args = *args}, sizeof(SgbTmaOnlineArgs));
    else
        sgb_start_step(&step, slot, args, sizeof *args);
    for (int tensor = forward; v->wgmma && tensor < 4 - forward; tensor++)
        describe_map(args, tensor, v->tilings[pass].step, &step.maps[step.map_count++]);
    step.grid[0] = (uint32_t)(v->wgmma && forward ? sgb_min(tiles, sink->device->multiprocessors) : tiles);
    step.grid[1] = v->wgmma && pass == SGB_ONLINE_DKV && v->head_dim > SGB_ONLINE_SLICE
                       ? 2
                       : (uint32_t)sgb_max(args->splits, 1);
    step.grid[2] = v->wgmma ? 1 : (uint32_t)sgb_ceil_div(columns, SGB_ONLINE_SLICE);
    step.block[0] = (uint32_t)sgb_online_threads(v, pass);
    step.shared_bytes = (uint32_t)sgb_online_shared_bytes(v, pass);
    if (step.grid[0])
        sgb_emit(sink, SGB_FAMILY_ATTENTION, &step);
}

void sgb_emit_online(SgbSink *sink, const SgbOnlineArgs *problem, bool backward, const void *choice) {
    const Choice *chosen = choice;
    SgbOnlineArgs args = *problem;
    const int64_t rows = (int64_t)args.batch * args.heads * args.queries;
    args.mask_ranges = chosen->mask_ranges;
    args.mask_ranges.base += sink->workspace;
    args.facts = sink->workspace + chosen->facts;
    args.partials = sink->workspace + chosen->partials;
    args.splits = chosen->splits;
    emit_rows(sink, &args, SGB_APPEND_KEYS, (int64_t)args.batch * args.num_kv_heads * args.new_keys);
    emit_rows(sink, &args, SGB_SCAN_MASK, chosen->mask_rows);
    if (backward) {
        emit_rows(sink, &args, SGB_PREPARE_BACKWARD, rows);
        emit_tiles(sink, &args, chosen->variant, SGB_ONLINE_DKV);
        emit_tiles(sink, &args, chosen->variant, SGB_ONLINE_DQ);
    } else {
        emit_tiles(sink, &args, chosen->variant, SGB_ONLINE_FORWARD);
        emit_rows(sink, &args, SGB_MERGE_SEGMENTS, args.splits ? rows : 0);
    }
}
