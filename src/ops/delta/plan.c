// Chooses and launches the delta op's kernels.
#include "ops/delta/delta.h"
#include "sgemm_bi/delta.h"

enum { MOST_STAGES = 3, BARRIER_BYTES = 16, TEAMS_PER_MULTIPROCESSOR = 2 };

typedef struct {
    SgbDeltaVariant variant;
    int32_t tiles, atoms, teams;
    bool has_steps, has_chunks;
    uint64_t prepared, saved, partials, rooms;
} Choice;
SGB_CHOICE(Choice);

bool sgb_delta_has_phase(const SgbDeltaArgs *args, SgbDeltaPhase phase) {
    return phase == SGB_LEAVING ? args->sequences.states != 0 : phase < SGB_LEAVING || args->dout.base != 0;
}

void sgb_lay_out_delta(SgbPlanner *planner, SgbDeltaArgs *args) {
    args->tiles = (int32_t)sgb_count_pieces(&args->sequences, SGB_SIDE, sgb_spare_tiles(args));
    const int64_t chunks = (int64_t)args->tiles * args->heads;
    args->prepared = sgb_reserve(planner, sgb_times(chunks, sgb_prepared_bytes(args)));
    if (args->dout.base) {
        args->saved = sgb_reserve(planner, sgb_times(chunks * args->slices, sgb_saved_bytes(args)));
        args->partials =
            sgb_reserve(planner, sgb_times(2 * (int64_t)args->sequences.tokens, sgb_partials(args, 0).row));
    }
}

void sgb_move_delta(SgbDeltaArgs *args, uint64_t workspace) {
    args->prepared += workspace;
    args->saved += workspace;
    args->partials += workspace;
    args->rooms += workspace;
}

// TMA also limits a pitch.
static bool has_aligned_rows(const SgbDeltaArgs *args) {
    const SgbView *const views[] = {&args->q, &args->k, &args->v, &args->out, &args->dout};
    uint64_t bits = 0;
    for (size_t i = 0; i < SGB_COUNT(views); i++)
        bits |= views[i]->base | (uint64_t)views[i]->row | (uint64_t)views[i]->column;
    return bits % 16 == 0 && (args->q.row | args->k.row) >> 40 == 0;
}

static SgbDeltaVariant best_variant(const SgbPlanner *planner, const SgbDeltaArgs *args) {
    const bool is_fast = args->on_tensor_cores && has_aligned_rows(args);
    SgbDeltaVariant variant = !is_fast                         ? SGB_DELTA_GENERAL
                              : sgb_has_wgmma(planner->device) ? SGB_DELTA_WGMMA
                                                               : SGB_DELTA_MMA;
    while (variant < SGB_DELTA_VARIANTS && !sgb_force_allows(&planner->force, (int)variant))
        variant++;
    return variant;
}

// A thread has eight columns of a row of dq or dk.
static int64_t summing_blocks(const SgbDeltaArgs *args) {
    return sgb_ceil_div((int64_t)args->sequences.tokens * (args->heads / args->group),
                        SGB_SUPPORT_THREADS / sgb_ceil_div(args->key_dim, 8));
}

// No other phase has more blocks or tasks.
static int64_t most_units(const SgbDeltaArgs *args) {
    return sgb_max(args->tiles, 2 * (int64_t)args->sequences.count * args->slices) * args->heads;
}

int32_t sgb_choose_delta(SgbPlanner *planner, const void *problem, void *choice) {
    SgbDeltaArgs args = *(const SgbDeltaArgs *)problem;
    const SgbSequencesArgs *s = &args.sequences;
    const SgbDeltaVariant variant = best_variant(planner, &args);
    const bool is_fast = variant != SGB_DELTA_GENERAL;
    const bool only_steps = is_fast && s->states && !s->cu_seqlens && s->length == 1;
    int teams = 0;
    args.atoms = is_fast ? (int)sgb_round_up(args.atoms, 2) : args.atoms;
    if (!only_steps)
        sgb_lay_out_delta(planner, &args);
    if (variant == SGB_DELTA_VARIANTS || sgb_max(most_units(&args), summing_blocks(&args)) > SGB_MAX_UNITS)
        return sgb_uncovered(&planner->force,
                             "%d tokens in %d sequences, with %d heads of %d x %d and these addresses",
                             s->tokens, s->count, args.heads, args.key_dim, args.value_dim);
    if (!is_fast) {
        teams = (int)sgb_min(most_units(&args),
                             (int64_t)TEAMS_PER_MULTIPROCESSOR * planner->device->multiprocessors);
        args.rooms = sgb_reserve(planner, 4 * sgb_room_floats(&args) * teams);
    }
    *(Choice *)choice = (Choice){variant,
                                 args.tiles,
                                 args.atoms,
                                 teams,
                                 only_steps || (is_fast && s->states && s->cu_seqlens),
                                 !only_steps,
                                 args.prepared,
                                 args.saved,
                                 args.partials,
                                 args.rooms};
    return SGB_OK;
}

// Two slices share a block's keys and queries, which pays once there are more blocks than run at once.
static int scan_groups(const SgbDevice *device, const SgbDeltaArgs *args, SgbDeltaKernel kernel) {
    const int64_t blocks =
        (int64_t)args->sequences.count * args->heads * args->slices * (args->dout.base ? 2 : 1);
    return kernel.variant == SGB_DELTA_WGMMA && kernel.atoms == 2 && args->slices % 2 == 0 &&
                   blocks > device->multiprocessors
               ? 2
               : 1;
}

static SgbMapSpec map_of(const SgbDeltaArgs *args, const SgbView *keys, size_t offset) {
    return (SgbMapSpec){
        offset,
        keys->base,
        3,
        2,
        {(uint64_t)args->key_dim, (uint64_t)(args->heads / args->group), (uint64_t)args->sequences.tokens},
        {(uint64_t)keys->column, (uint64_t)sgb_max(keys->row, keys->column)},
        {SGB_SIDE, 1, SGB_SIDE}};
}

static void launch(SgbSink *sink, const SgbDeltaArgs *args, SgbDeltaKernel kernel, int64_t blocks, int rows) {
    const bool is_scan = kernel.role == SGB_DELTA_SCAN || kernel.role == SGB_DELTA_SCAN_BACKWARD;
    const int bytes = sgb_delta_shared_bytes(kernel);
    SgbScanArgs own = {*args};
    SgbStep step;
    own.delta.stages = (int32_t)sgb_min(MOST_STAGES, sink->device->shared_bytes / (bytes + BARRIER_BYTES));
    sgb_start_step(&step, sgb_delta_slot(kernel), &own, is_scan ? sizeof own : sizeof own.delta);
    if (is_scan && kernel.variant == SGB_DELTA_WGMMA) {
        step.maps[step.map_count++] = map_of(args, &args->k, offsetof(SgbScanArgs, k));
        step.maps[step.map_count++] = map_of(args, &args->q, offsetof(SgbScanArgs, q));
    }
    step.block[0] = (uint32_t)sgb_delta_threads(kernel);
    step.grid[0] = (uint32_t)blocks;
    step.grid[1] = (uint32_t)rows;
    step.shared_bytes =
        (uint32_t)(is_scan && kernel.variant != SGB_DELTA_GENERAL ? own.delta.stages * (bytes + BARRIER_BYTES)
                                                                  : bytes);
    step.support = kernel.role == SGB_DELTA_PREPARE || (kernel.role == SGB_DELTA_STEP && args->tiles);
    sgb_emit(sink, SGB_FAMILY_DELTA, &step);
}

static void launch_fast(SgbSink *sink, SgbDeltaArgs *args, SgbDeltaKernel kernel) {
    const int64_t count = args->sequences.count, waves = 4 * (int64_t)sink->device->multiprocessors;
    if (kernel.role == SGB_DELTA_PREPARE) {
        const int64_t pairs = args->heads / args->group * sgb_ceil_div(args->group, 2);
        launch(sink, args, kernel, (args->phase == SGB_LEAVING ? count : args->tiles) * pairs, 1);
    } else if (kernel.role ==
               SGB_DELTA_GRADIENTS) { // a block's loads overlap its work from its second head on
        args->heads_per_block = (int32_t)sgb_min(
            sgb_power_of_two_from(sgb_ceil_div((int64_t)args->tiles * args->heads, waves)), args->heads);
        launch(sink, args, kernel, args->tiles * sgb_ceil_div(args->heads, args->heads_per_block), 1);
    } else {
        kernel.groups = scan_groups(sink->device, args, kernel);
        launch(sink, args, kernel, count * args->heads * (args->slices / kernel.groups),
               args->dout.base ? 2 : 1);
    }
}

void sgb_emit_delta(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *c = choice;
    SgbDeltaArgs args = *(const SgbDeltaArgs *)problem;
    const SgbDeltaRole roles[] = {[SGB_PREPARING] = SGB_DELTA_PREPARE,
                                  [SGB_SCANNING] = args.dout.base ? SGB_DELTA_SCAN_BACKWARD : SGB_DELTA_SCAN,
                                  [SGB_LEAVING] = SGB_DELTA_PREPARE,
                                  [SGB_DIFFERENTIATING] = SGB_DELTA_GRADIENTS,
                                  [SGB_SUMMING] = SGB_DELTA_SUM_HEADS};
    SgbDeltaKernel kernel = {SGB_DELTA_STEP, c->variant, args.type == SGB_TYPE_F16,
                             args.is_delta,  c->atoms,   1};
    args.tiles = c->tiles, args.atoms = c->atoms, args.has_steps = c->has_steps;
    args.prepared = c->prepared, args.saved = c->saved, args.partials = c->partials, args.rooms = c->rooms;
    sgb_move_delta(&args, sink->workspace);
    if (c->has_steps)
        launch(sink, &args, kernel, (int64_t)args.sequences.count * args.heads,
               (int)sgb_ceil_div(args.slices, 2));
    for (args.phase = 0; c->has_chunks && args.phase <= SGB_SUMMING; args.phase++) {
        kernel.role = roles[args.phase];
        if (!sgb_delta_has_phase(&args, args.phase))
            continue;
        if (args.phase == SGB_SUMMING)
            launch(sink, &args, kernel, summing_blocks(&args), 2);
        else if (c->teams)
            launch(sink, &args, kernel, c->teams, 1);
        else
            launch_fast(sink, &args, kernel);
    }
}
