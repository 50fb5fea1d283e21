// Picks the kernels of attention, and launches them.
#include "attention/spread.h"
#include "ops/attention/kernels.h"
#include "ops/attention/tensors.h"

enum { MOST_PARTIAL_BYTES = 128 << 20, MOST_SPLITS = 65535 }; // under split-K
enum { FEW_ROWS = 32 };    // of a KV head, which make a call one of decoding
enum { FEW_SEGMENTS = 4 }; // which a block that decodes may take in turn
// Stored ds takes at most this many times q's memory, so a call's still grows only with its length.
enum { MOST_STORED_BYTES = 1280 << 20, MOST_STORED_QS = 20 };
enum { MOST_WAVES = 16, MOST_EXTRA_STAGES = 5 };
_Static_assert(sizeof(SgbTmaAttentionArgs) <= SGB_MAX_ARGS_BYTES, "a step holds them");

// With offsets in the workspace.
typedef struct {
    const SgbAttentionVariant *variant;
    SgbHeadsView mask_ranges;
    int64_t mask_rows;
    uint64_t facts, partials;
    int32_t splits;       // 0 without split-K
    int32_t stored_units; // whose ds is in `partials` at a time, or 0
} Choice;
SGB_CHOICE(Choice);

// wgmma's dq takes one head at a time, and the other kernels the rows of a KV head.
static int64_t count_tiles(const SgbAttentionArgs *args, const SgbAttentionVariant *v,
                           SgbAttentionPass pass) {
    const int64_t group = v->kind == SGB_WGMMA_KIND && pass == SGB_PASS_DQ ? 1 : args->group.value;
    const int64_t rows = pass == SGB_PASS_DKV ? args->keys : args->queries * group;
    return args->batch * (args->heads / group) * sgb_ceil_div(rows, 16 * v->tilings[pass].warps);
}

// Of a tensor of queries or of keys: its rows, heads and entries.
static void find_sizes(const SgbAttentionArgs *args, bool of_keys, int64_t sizes[3]) {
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
static bool describe_map(const SgbAttentionArgs *args, int tensor, int box_rows, SgbMapSpec *map) {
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
                        .box = {64, (uint32_t)box_rows, 1, 1}};
    for (int i = 0; i < 3; i++) {
        map->sizes[1 + i] = (uint64_t)sizes[i];
        map->strides[i] = sizes[i] > 1 ? (uint64_t)strides[i] : 16;
        fits = fits && sizes[i] > 0 && map->strides[i] && map->strides[i] >> 40 == 0;
    }
    return fits && map->sizes[0] > 0;
}

static bool has_few_rows(const SgbAttentionArgs *args) {
    return (int64_t)args->queries * args->group.value <= FEW_ROWS;
}

static bool has_dropout(const SgbAttentionArgs *args) {
    return sgb_to_bits(args->dropout) << 1;
}

static bool suits_decoding(const SgbAttentionArgs *args) {
    return args->aligned && !has_dropout(args);
}

static bool suits_wgmma(const SgbDevice *device, const SgbAttentionArgs *args, bool backward) {
    SgbMapSpec map;
    const bool writes_chunks = backward
                                   ? sgb_heads_are_aligned(&args->dq) && sgb_heads_are_aligned(&args->dk) &&
                                         sgb_heads_are_aligned(&args->dv)
                                   : sgb_heads_are_aligned(&args->out);
    bool fits = sgb_has_wgmma(device) && args->aligned && writes_chunks && !args->mask.base &&
                args->prescale == 1.0F && !args->alibi_slopes && args->dropout < 1.0F &&
                !args->first_positions &&
                !(args->block_table && (args->key_starts || args->page_size.value % SGB_PAGE_BOX));
    for (int tensor = !backward; tensor < 3 + backward; tensor++)
        fits = fits && describe_map(args, tensor, 64, &map);
    return fits;
}

// The most keys from the start of a tile's first segment to its end.
static int64_t find_span(const SgbAttentionArgs *args) {
    const int64_t span = sgb_min(args->keys, (int64_t)args->window + args->lookahead + args->queries);
    const bool start_anywhere = span < args->keys || args->mask.base || args->first_positions;
    return sgb_round_up(span + (start_anywhere ? SGB_KEY_SEGMENT - 1 : 0), 128);
}

static int64_t count_segments(const SgbAttentionArgs *args) {
    return sgb_ceil_div(find_span(args), SGB_KEY_SEGMENT);
}

static int64_t score_bytes(const SgbAttentionArgs *args, const SgbAttentionVariant *v) {
    return sgb_times(count_tiles(args, v, SGB_PASS_FORWARD),
                     (int64_t)sgb_spread_rows(args) * sgb_scored_bytes((int)find_span(args)));
}

// It pays while all the blocks that sum can run at once.
static bool suits_spreading(const SgbPlanner *planner, const SgbAttentionArgs *args,
                            const SgbAttentionVariant *v, bool named) {
    const int64_t span = find_span(args), slices = sgb_ceil_div(args->v_head_dim, SGB_SUMMED_COLUMNS);
    return suits_decoding(args) && !args->mask.base && span && slices &&
           count_segments(args) <= SGB_MOST_SPREAD_SEGMENTS &&
           sgb_weights_of((int)span, sgb_spread_rows(args)) <= planner->device->shared_bytes &&
           score_bytes(args, v) <= sgb_spare_bytes(planner) &&
           (named || (has_few_rows(args) &&
                      count_tiles(args, v, SGB_PASS_FORWARD) <= planner->device->multiprocessors / slices));
}

static void choose_splits(SgbPlanner *planner, const SgbAttentionArgs *args, Choice *choice) {
    const int64_t segments = count_segments(args);
    const int64_t bytes = sgb_times(sgb_attention_rows(args), segments * sgb_segment_bytes(args));
    const int64_t tiles = count_tiles(args, choice->variant, SGB_PASS_FORWARD);
    const bool fills_gpu = 2 * tiles >= 3 * planner->device->multiprocessors;
    // When decoding, one long sequence would outlast the rest.
    const bool may_straggle = has_few_rows(args) && segments > FEW_SEGMENTS;
    if ((may_straggle || !fills_gpu) && args->keys > SGB_KEY_SEGMENT && segments <= MOST_SPLITS &&
        bytes > 0 && tiles > 0 && args->batch * ((int64_t)args->heads * args->queries + 1) <= SGB_MAX_UNITS &&
        bytes <= sgb_min(sgb_spare_bytes(planner), MOST_PARTIAL_BYTES)) {
        choice->splits = (int32_t)segments;
        choice->partials = sgb_reserve(planner, bytes);
    }
}

// Of a forward pass that has no room for its totals in shared memory, and keeps them in the workspace.
static bool has_outside_totals(const SgbAttentionArgs *args, const SgbAttentionVariant *v) {
    return v->kind != SGB_DECODING_KIND && v->tilings[SGB_PASS_FORWARD].wide && count_segments(args) > 1;
}

// Persistent blocks take several tiles each. A multiprocessor holds 128 rows of them or more.
static int64_t count_persistent(const SgbDevice *device, const SgbAttentionArgs *args,
                                const SgbAttentionVariant *v) {
    return sgb_min(count_tiles(args, v, SGB_PASS_FORWARD),
                   device->multiprocessors * sgb_ceil_div(8, v->tilings[SGB_PASS_FORWARD].warps));
}

static int64_t total_bytes(const SgbDevice *device, const SgbAttentionArgs *args,
                           const SgbAttentionVariant *v) {
    const int64_t each =
        16LL * v->tilings[SGB_PASS_FORWARD].warps * sgb_attention_slice(v, SGB_PASS_FORWARD) * 4;
    return has_outside_totals(args, v) ? count_persistent(device, args, v) * each : 0;
}

static bool suits(const SgbPlanner *planner, const SgbAttentionArgs *args, bool backward,
                  const SgbAttentionVariant *v) {
    const bool forced = planner->force.variants, named = forced && !planner->force.by_backend;
    const bool few_rows = !backward && has_few_rows(args);
    if (v->kind == SGB_SPREAD_KIND)
        return !backward && suits_spreading(planner, args, v, named);
    if (v->kind == SGB_DECODING_KIND)
        return !backward && (few_rows || named) && suits_decoding(args);
    const bool has_room = backward || total_bytes(planner->device, args, v) <= sgb_spare_bytes(planner);
    if (v->kind == SGB_PORTABLE_KIND)
        return has_room || named;
    // A few rows on a long cache want split-K, which wgmma's kernel lacks.
    return (forced || (has_room && !few_rows)) && suits_wgmma(planner->device, args, backward) &&
           v->options == (has_dropout(args) || sgb_to_bits(args->softcap) << 1);
}

// Packed sequences that are aligned at their ends may have any diagonal.
static bool is_triangular(const SgbAttentionArgs *args) {
    const bool packed = args->cu_seqlens_q || args->cu_seqlens_k;
    return args->lookahead == 0 && !(packed && args->end_aligned) &&
           args->diagonal + (args->end_aligned ? args->keys - args->queries : 0) <= 0;
}

// Of one head.
static int64_t count_stored_tiles(const SgbAttentionArgs *args) {
    const int64_t rows = sgb_ceil_div(args->queries, 128);
    return is_triangular(args) ? rows * (rows + 1) / 2 : rows * sgb_ceil_div(args->keys, 128);
}

static int64_t stored_bytes(const SgbAttentionArgs *args) {
    return sgb_times(count_stored_tiles(args), (int64_t)args->group.value * SGB_STORED_TILE_BYTES);
}

// Storing ds spares two of seven GEMMs. But dq's blocks can no longer fill the gaps that dk's leave, so each
// launch needs enough of those. Times count GEMMs on one tile of queries and keys.
static void choose_storing(SgbPlanner *planner, const SgbAttentionArgs *args, Choice *choice) {
    const int64_t bytes = stored_bytes(args), all = (int64_t)args->batch * args->num_kv_heads;
    const bool named = planner->force.variants && !planner->force.by_backend;
    const int64_t linear =
        named ? INT64_MAX : sgb_times(sgb_attention_rows(args), 2LL * MOST_STORED_QS * args->head_dim);
    const int64_t most =
        sgb_min(sgb_spare_bytes(planner), sgb_min(linear, MOST_STORED_BYTES)) / sgb_max(bytes, 1);
    if (!sgb_may_store_ds(choice->variant) || !most || !all || !bytes)
        return;
    const int64_t launches = sgb_ceil_div(all, most), units = sgb_ceil_div(all, launches);
    const int64_t seen = sgb_min(args->queries, (int64_t)args->window + args->lookahead + 128);
    const double longest = (double)(args->group.value * sgb_ceil_div(seen, 128));
    const int64_t keys = args->cu_seqlens_k ? args->total_keys : (int64_t)args->batch * args->keys;
    const double share = longest * (double)(args->num_kv_heads * sgb_ceil_div(keys, 128)) /
                         (args->lookahead == 0 && seen == args->queries ? 2 : 1) /
                         planner->device->multiprocessors;
    const double storing = 4.3 * fmax(share, (double)launches * longest) + 1.3 * share + 8 * (double)launches;
    if (storing < fmax(7 * share, 4 * longest) || named) {
        choice->stored_units = (int32_t)units;
        choice->partials = sgb_reserve(planner, units * bytes);
    }
}

// Takes the narrowest variant that holds a row. A wider one will do if its blocks have as many keys.
int32_t sgb_choose_attention(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbAttentionProblem *p = problem;
    const SgbAttentionArgs *args = &p->args;
    const bool backward = p->backward;
    const int width = (int)sgb_max(args->head_dim, args->v_head_dim);
    Choice *chosen = choice;
    *chosen = (Choice){0};
    chosen->mask_rows = sgb_lay_out_mask_ranges(args, &chosen->mask_ranges);
    chosen->mask_ranges.base = sgb_reserve(planner, chosen->mask_rows * (int64_t)sizeof(SgbVisible));
    for (const SgbAttentionVariant *v = sgb_attention_variants; v->name && !chosen->variant; v++)
        if ((v->tier == SGB_TIER_TENSOR) == args->on_tensor_cores && v->head_dim >= width &&
            sgb_key_block(v->head_dim) == sgb_key_block(width) &&
            sgb_force_allows(&planner->force, (int)(v - sgb_attention_variants)) &&
            suits(planner, args, backward, v))
            chosen->variant = v;
    if (!chosen->variant)
        return sgb_uncovered(&planner->force, "this attention, with a head_dim of %d", width);
    if (chosen->variant->kind == SGB_SPREAD_KIND) {
        chosen->partials = sgb_reserve(planner, score_bytes(args, chosen->variant));
        return SGB_OK;
    }
    if (backward)
        chosen->facts = sgb_reserve(planner, sgb_attention_rows(args) * (int64_t)sizeof(SgbQueryFacts));
    else if (chosen->variant->kind != SGB_WGMMA_KIND)
        choose_splits(planner, args, chosen);
    if (backward && chosen->variant->kind == SGB_WGMMA_KIND)
        choose_storing(planner, args, chosen);
    if (!backward && !chosen->splits)
        chosen->partials = sgb_reserve(planner, total_bytes(planner->device, args, chosen->variant));
    return SGB_OK;
}

static void emit_rows(SgbSink *sink, SgbAttentionArgs *args, int job, int64_t rows) {
    SgbStep step;
    if (rows == 0)
        return;
    args->job = job;
    sgb_start_step(&step, SGB_ATTENTION_ROWS_SLOT, args, sizeof *args);
    step.support = true;
    step.block[0] = 32 * SGB_ATTENTION_ROW_WARPS;
    step.grid[0] = (uint32_t)sgb_ceil_div(rows, SGB_ATTENTION_ROW_WARPS);
    sgb_emit(sink, SGB_FAMILY_ATTENTION, &step);
}

static void emit_merge(SgbSink *sink, const SgbAttentionArgs *args) {
    SgbStep step;
    sgb_start_step(&step, SGB_ATTENTION_MERGE_SLOT, args, sizeof *args);
    step.support = true;
    step.block[0] = 32 * (uint32_t)sgb_ceil_div(args->v_head_dim, 32);
    step.grid[0] = (uint32_t)(args->batch * (args->heads * args->queries + (args->checked != 0)));
    sgb_emit(sink, SGB_FAMILY_ATTENTION, &step);
}

static void emit_step(SgbSink *sink, SgbStep *step, const SgbAttentionVariant *v, SgbAttentionPass pass,
                      int64_t blocks) {
    step->grid[0] = (uint32_t)blocks;
    step->block[0] = (uint32_t)sgb_attention_threads(v, pass);
    step->shared_bytes = (uint32_t)sgb_max(step->shared_bytes, sgb_attention_shared_bytes(v, pass));
    if (blocks)
        sgb_emit(sink, SGB_FAMILY_ATTENTION, step);
}

static void emit_tiles(SgbSink *sink, const SgbAttentionArgs *args, const SgbAttentionVariant *v,
                       SgbAttentionPass pass) {
    const int64_t columns = pass == SGB_PASS_FORWARD ? args->v_head_dim
                            : pass == SGB_PASS_DQ    ? args->head_dim
                                                     : sgb_max(args->head_dim, args->v_head_dim);
    SgbStep step;
    sgb_start_step(&step, sgb_attention_slot(v, pass, args->type), args, sizeof *args);
    step.grid[1] = (uint32_t)sgb_max(args->splits, 1);
    step.grid[2] = (uint32_t)sgb_ceil_div(columns, sgb_attention_slice(v, pass));
    const bool persists = pass == SGB_PASS_FORWARD && !args->splits && has_outside_totals(args, v);
    emit_step(sink, &step, v, pass,
              persists ? count_persistent(sink->device, args, v) : count_tiles(args, v, pass));
}

// A cache is often far from full, so a large grid gives each block several segments instead of growing. A
// small one shares out the atoms of V too, although each block then reads all of K.
static void emit_decoding(SgbSink *sink, SgbAttentionArgs *args, const SgbAttentionVariant *v) {
    const SgbAttentionPass pass = SGB_PASS_FORWARD;
    const int64_t tiles = count_tiles(args, v, pass), room = sink->device->multiprocessors;
    const int64_t atoms = sgb_ceil_div(args->v_head_dim, 64), splits = sgb_max(args->splits, 1);
    const int64_t rounds = sgb_max(tiles * splits / (MOST_WAVES * room), 1);
    const int64_t own_atoms =
        sgb_min(sgb_max(sgb_ceil_div(tiles * splits * atoms, room), 1), sgb_attention_slice(v, pass) / 64);
    const int64_t least = sgb_attention_shared_bytes(v, pass), stage_bytes = v->tilings[pass].step * 128LL;
    SgbStep step;
    const int64_t rows = sgb_ceil_div(splits, rounds), slices = sgb_ceil_div(atoms, own_atoms);
    // A block with a multiprocessor to itself gets more stages. Under PDL that also keeps others off it.
    const int64_t extra = tiles * rows * slices <= room
                              ? sgb_min((sink->device->shared_bytes - least) / stage_bytes, MOST_EXTRA_STAGES)
                              : 0;
    args->own_columns = (int32_t)(64 * own_atoms);
    args->stages = v->tilings[pass].stages + (int32_t)extra;
    sgb_start_step(&step, sgb_attention_slot(v, pass, args->type), args, sizeof *args);
    step.grid[1] = (uint32_t)rows;
    step.grid[2] = (uint32_t)slices;
    step.shared_bytes = (uint32_t)(least + extra * stage_bytes);
    emit_step(sink, &step, v, pass, tiles);
}

static void emit_spread(SgbSink *sink, SgbAttentionArgs *args, const SgbAttentionVariant *v) {
    const int64_t tiles = count_tiles(args, v, SGB_PASS_FORWARD);
    SgbStep step;
    args->span = (int32_t)find_span(args);
    sgb_start_step(&step, sgb_attention_slot(v, SGB_PASS_FORWARD, args->type), args, sizeof *args);
    step.grid[1] = (uint32_t)args->span / SGB_SCORED_KEYS;
    emit_step(sink, &step, v, SGB_PASS_FORWARD, tiles);
    sgb_start_step(&step, sgb_attention_slot(v, SGB_PASS_SUMS, args->type), args, sizeof *args);
    step.grid[1] = (uint32_t)sgb_ceil_div(args->v_head_dim, SGB_SUMMED_COLUMNS) + (args->checked != 0);
    step.shared_bytes = (uint32_t)sgb_weights_of(args->span, sgb_spread_rows(args));
    emit_step(sink, &step, v, SGB_PASS_SUMS, tiles);
}

static void emit_with_maps(SgbSink *sink, const SgbTmaAttentionArgs *all, const SgbAttentionVariant *v,
                           SgbAttentionPass pass, int64_t blocks) {
    const int box_rows = sgb_has_small_pages(&all->args) ? SGB_PAGE_BOX : sgb_attention_box_rows(v, pass);
    static const unsigned TENSORS[] = {
        [SGB_PASS_FORWARD] = 0x6, [SGB_PASS_DQ] = 0xF, [SGB_PASS_STORED] = 0x2};
    SgbStep step;
    sgb_start_step(&step, sgb_attention_slot(v, pass, all->args.type), all, sizeof *all);
    for (int tensor = 0; tensor < 4; tensor++)
        if (TENSORS[pass] >> tensor & 1)
            describe_map(&all->args, tensor, box_rows, &step.maps[step.map_count++]);
    emit_step(sink, &step, v, pass, blocks);
}

static void emit_wgmma(SgbSink *sink, const SgbAttentionArgs *args, const Choice *chosen, bool backward) {
    const SgbAttentionVariant *v = chosen->variant;
    const int32_t units = args->batch * args->num_kv_heads,
                  each = chosen->stored_units ? chosen->stored_units : units;
    SgbTmaAttentionArgs all = {.args = *args,
                               .triangular = is_triangular(args),
                               .head_tiles = (uint32_t)count_stored_tiles(args),
                               .row_tiles = (uint32_t)sgb_ceil_div(args->keys, 128),
                               .stored = chosen->stored_units ? args->partials : 0};
    if (!backward)
        emit_with_maps(sink, &all, v, SGB_PASS_FORWARD, count_persistent(sink->device, args, v));
    for (; backward && all.first_unit < units; all.first_unit += all.units) {
        all.units = (int32_t)sgb_min(each, units - all.first_unit);
        all.key_blocks =
            (int32_t)(all.units * sgb_ceil_div(args->keys, 128) * (1 + v->tilings[SGB_PASS_DKV].wide));
        const int64_t pairs = (int64_t)all.units * args->group.value * sgb_ceil_div(args->queries, 256);
        emit_with_maps(sink, &all, v, SGB_PASS_DQ,
                       all.key_blocks + (all.stored ? 0 : count_tiles(args, v, SGB_PASS_DQ)));
        if (all.stored)
            emit_with_maps(sink, &all, v - v->options, SGB_PASS_STORED,
                           sgb_min(pairs, sink->device->multiprocessors));
    }
}

void sgb_emit_attention(SgbSink *sink, const void *problem, const void *choice) {
    const SgbAttentionProblem *p = problem;
    const bool backward = p->backward;
    const Choice *chosen = choice;
    SgbAttentionArgs args = p->args;
    const SgbAttentionVariant *v = chosen->variant;
    const int64_t heads = (int64_t)args.batch * args.heads;
    args.mask_ranges = chosen->mask_ranges;
    args.mask_ranges.base += sink->workspace;
    args.facts = sink->workspace + chosen->facts;
    args.partials = sink->workspace + chosen->partials;
    args.splits = chosen->splits;
    // Appending, merging and spreading check the lengths themselves.
    if (args.checked && !args.new_keys && !args.splits && v->kind != SGB_SPREAD_KIND)
        emit_rows(sink, &args, SGB_CHECK_LENGTHS, args.batch);
    emit_rows(sink, &args, SGB_APPEND_KEYS, (int64_t)args.batch * args.num_kv_heads * args.new_keys);
    emit_rows(sink, &args, SGB_SCAN_MASK, chosen->mask_rows);
    if (backward)
        emit_rows(sink, &args, SGB_PREPARE_BACKWARD,
                  heads * sgb_ceil_div(args.queries, SGB_PREPARED_QUERIES));
    if (v->kind == SGB_WGMMA_KIND) {
        emit_wgmma(sink, &args, chosen, backward);
    } else if (v->kind == SGB_SPREAD_KIND) {
        emit_spread(sink, &args, v);
    } else if (v->kind == SGB_DECODING_KIND) {
        emit_decoding(sink, &args, v);
    } else if (backward) {
        emit_tiles(sink, &args, v, SGB_PASS_DKV);
        emit_tiles(sink, &args, v, SGB_PASS_DQ);
    } else {
        emit_tiles(sink, &args, v, SGB_PASS_FORWARD);
    }
    if (args.splits)
        emit_merge(sink, &args);
}
