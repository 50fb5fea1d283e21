// Picks the kernels of the row operations, and launches them.
#include <stdio.h>

#include "ops/rows/rows.h"
#include "rows/args.h"

// A job is a team for an operation, or a fold. It has a slot for each form: any 16-bit type, any f32, and
// then whole runs of each type.
enum { FOLD_SUMS = SGB_WEIGHT_GRADIENT, FOLD_WEIGHTS, FOLD_ANY, JOBS };
enum { ANY_16, ANY_F32, WHOLE, FORMS = WHOLE + 3 };
enum { SLOT_RESULTS = FORMS * JOBS };

enum { BY_TEAMS, BY_FOLDS };
static const char *const VARIANTS[] = {"tree_teams", "tree_folds", NULL};

// The deepest levels of a team fill 96 KiB of shared memory at most.
enum {
    RUN = 8,
    THREADS = 256,
    TEAM = 512,
    MOST_DEPTH = 5,
    LARGE_TEAM = 1024,
    LARGE_DEPTH = 3,
    FOLD_DEPTH = 2,
    FEW_RUNS = 1 << 21
};

// Without workspace one block takes a whole sum, so it needs more levels, and has room for fewer threads.
enum {
    DEEP_TEAM = 128,
    LONGEST_FOR_A_TEAM = 1 << 30,
    MOST_FOLD_DEPTH = 12,
    DEEP_FOLD = 64,
    DEEPEST_FOLD = 29
};

// With offsets in the workspace, which the parts use in turn. So do successive folds the two partials.
typedef struct {
    bool by_teams;    // the first part
    bool in_one_fold; // each pass has a single launch, which is slower and needs no partials
    uint64_t states, partials[2];
} Choice;
SGB_CHOICE(Choice);

// The launch bound leaves a thread the 64, 80 or 128 registers that it needs to hold four runs.
static int most_threads(int operation, int form) {
    const bool backward = operation >= SGB_SUM_BACK,
               keeps_little = operation == SGB_SUM || operation == SGB_LOG_SOFTMAX;
    if (form > WHOLE + SGB_F32)
        return backward && sgb_row_is_norm(operation) ? 768 : LARGE_TEAM;
    return keeps_little ? LARGE_TEAM : backward || (operation == SGB_LAYER && form < WHOLE) ? TEAM : 768;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[JOBS] = {"sum",
                                            NULL,
                                            "rms_norm",
                                            "layer_norm",
                                            "softmax",
                                            "log_softmax",
                                            NULL,
                                            NULL,
                                            "rms_norm_backward",
                                            "layer_norm_backward",
                                            "softmax_backward",
                                            "log_softmax_backward",
                                            "fold_sums",
                                            "fold_weights",
                                            "fold_any"};
    static const char *const FORM_NAMES[FORMS] = {"16", "f32", "whole_f32", "whole_bf16", "whole_f16"};
    const int job = slot / FORMS, form = slot % FORMS;
    const bool teams = job < FOLD_SUMS;
    sgb_start_spec(spec, SGB_FAMILY_ROWS, slot, "rows_results",
                   slot == SLOT_RESULTS ? "rows/results.cu"
                   : teams              ? "rows/teams.cu"
                                        : "rows/folds.cu");
    if (slot == SLOT_RESULTS || !NAMES[job] || (job == FOLD_ANY && form >= WHOLE))
        return slot == SLOT_RESULTS;
    snprintf(spec->info.name, sizeof spec->info.name, "rows_%s_%s", NAMES[job], FORM_NAMES[form]);
    sgb_name_variant(spec, VARIANTS[teams ? BY_TEAMS : BY_FOLDS], "");
    spec->info.threads = teams ? most_threads(job, form) : THREADS;
    if (spec->info.threads == 768 && device->target >= 100) // whose code needs a few more
        spec->info.threads = 640;
    sgb_define(spec, "THREADS", spec->info.threads);
    sgb_define(spec, "LAYOUT", form >= WHOLE ? 1 : teams ? 2 : 0); // as in common/eights.cuh
    sgb_define(spec, "TYPE", form >= WHOLE ? form - WHOLE : form == ANY_F32 ? SGB_F32 : SGB_TYPE_16);
    sgb_define(spec, "OPERATION",
               teams                 ? job
               : job == FOLD_SUMS    ? SGB_SUM
               : job == FOLD_WEIGHTS ? SGB_WEIGHT_GRADIENT
                                     : -1);
    return true;
}

static int count_slots(void) {
    return SLOT_RESULTS + 1;
}

static SgbVariantName name_variant(int index) {
    return (SgbVariantName){VARIANTS[index], "", SGB_ANY_TIER};
}

const SgbKernelTable sgb_rows_kernels = {count_slots, describe, name_variant};

// How threads share sums: `threads` for each, which leave `classes` of it and fold 4 << depth terms each.
typedef struct {
    int64_t threads, classes;
    int depth;
    int64_t across; // the sums in a block
} Share;

static int depth_for(int64_t terms) {
    return __builtin_ctzll((uint64_t)sgb_max(terms / 4, 1));
}

static Share share_team(const SgbRowArgs *args, int most) {
    const int64_t runs = sgb_power_of_two_from(sgb_ceil_div(args->length, RUN));
    const bool large = most == LARGE_TEAM && runs / LARGE_TEAM <= 4 << LARGE_DEPTH;
    const int64_t threads = sgb_min(sgb_max(runs / 4, sgb_min(runs, 4)), large ? LARGE_TEAM : TEAM);
    const int64_t team = runs / TEAM > 4 << MOST_DEPTH ? DEEP_TEAM : threads;
    return (Share){team, 1, depth_for(runs / team), sgb_ceil_div(128, team)};
}

static Share share_fold(const SgbRowArgs *args, int64_t length, bool in_one_fold) {
    const int64_t terms = sgb_power_of_two_from(length), items = args->rows * sgb_ceil_div(args->inner, RUN);
    const int64_t most = THREADS / sgb_min(sgb_power_of_two_from(items), 8), each = 4 << FOLD_DEPTH;
    if (in_one_fold && depth_for(terms / most) > MOST_FOLD_DEPTH &&
        depth_for(terms / DEEP_FOLD) <= DEEPEST_FOLD)
        return (Share){DEEP_FOLD, 1, depth_for(terms / DEEP_FOLD), 1};
    const bool splits = terms > most * (in_one_fold ? 4 << MOST_FOLD_DEPTH : each);
    const int64_t threads = splits ? 8 : sgb_min(sgb_max(terms / 4, 1), most);
    // A launch that could not fill a GPU gets twice the threads, if the next one can still finish the sums.
    const bool doubles = splits && items <= FEW_RUNS / terms && 2 * terms / threads / each <= most * each;
    const int64_t classes = splits ? terms / threads / each << doubles : 1;
    return (Share){threads, classes, depth_for(splits ? each >> doubles : terms / threads),
                   THREADS / threads};
}

static int64_t count_fold_blocks(const SgbRowArgs *args, Share share) {
    return sgb_ceil_div(sgb_times(args->rows, sgb_ceil_div(share.classes * args->inner, RUN)), share.across);
}

// Whether it writes a result for each element, after its passes.
static bool has_results(const SgbRowArgs *args) {
    return args->operation > SGB_MEAN && args->operation != SGB_WEIGHT_GRADIENT;
}

static bool suits_teams(const SgbRowArgs *args) {
    return args->inner == 1 && args->operation != SGB_WEIGHT_GRADIENT && !sgb_row_spreads(args->operation) &&
           args->length <= LONGEST_FOR_A_TEAM && args->rows / share_team(args, TEAM).across < SGB_MAX_UNITS;
}

// A few long rows leave most of the GPU idle under teams.
static bool prefers_teams(const SgbDevice *device, const SgbRowArgs *args) {
    const int depth = share_team(args, TEAM).depth;
    return suits_teams(args) && depth <= MOST_DEPTH &&
           (depth <= (args->operation > SGB_MEAN ? 3 : 1) || 4 * args->rows >= device->multiprocessors);
}

static int32_t reserve_for_folds(SgbPlanner *planner, const SgbRowProblem *p, Choice *chosen) {
    int64_t bytes[2] = {0};
    for (const SgbRowArgs *args = p->parts + chosen->by_teams; args < p->parts + p->count; args++) {
        Share share = share_fold(args, args->length, chosen->in_one_fold);
        if (count_fold_blocks(args, share) > SGB_MAX_UNITS)
            return sgb_uncovered(&planner->force, "%" PRId64 " rows of %" PRId64 " x %" PRId64, args->rows,
                                 args->length, args->inner);
        for (int i = 0; i < 2 && share.classes > 1;
             i++, share = share_fold(args, share.classes, chosen->in_one_fold))
            bytes[i] = sgb_max(bytes[i], 4 * args->rows * share.classes * args->inner);
    }
    if (!chosen->by_teams && has_results(p->parts))
        chosen->states = sgb_reserve(planner, p->parts->rows * (int64_t)sizeof(SgbRowState));
    for (int i = 0; i < 2; i++)
        chosen->partials[i] = sgb_reserve(planner, bytes[i]);
    return SGB_OK;
}

// `force` is for the first part. A norm's parameter gradients after it always take folds.
int32_t sgb_choose_rows(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbRowProblem *p = problem;
    const uint64_t forced = planner->force.variants;
    const int64_t before = planner->reserved;
    Choice *chosen = choice;
    *chosen = (Choice){forced ? forced == 1U << BY_TEAMS : prefers_teams(planner->device, p->parts)};
    if (chosen->by_teams && !suits_teams(p->parts))
        return sgb_uncovered(&planner->force, "this operation, which is not a sum along each row");
    if (sgb_row_spreads(p->parts->operation))
        return SGB_OK;
    SGB_TRY(reserve_for_folds(planner, p, chosen));
    if (planner->reserved <= planner->workspace_bytes)
        return SGB_OK;
    planner->reserved = before;
    *chosen = (Choice){forced ? chosen->by_teams : suits_teams(p->parts), true};
    return reserve_for_folds(planner, p, chosen);
}

// `whole` is whether the sizes and types allow whole runs.
static int form_of(int type, bool whole, uint64_t addresses) {
    return whole && addresses % 16 == 0 ? WHOLE + type : type == SGB_F32;
}

static void start_job(SgbStep *step, const SgbRowLaunch *launch, int job, int form, int64_t across,
                      int64_t down) {
    sgb_start_step(step, FORMS * job + form, launch, sizeof *launch);
    step->block[0] = (uint32_t)across;
    step->block[1] = (uint32_t)down;
    step->shared_bytes = (uint32_t)(sgb_max(launch->depth, 1) * across * down * RUN * 4);
}

static void emit_teams(SgbSink *sink, SgbRowLaunch launch) {
    const SgbRowArgs *args = &launch.row;
    const int job = args->operation == SGB_MEAN ? SGB_SUM : args->operation;
    const uint64_t parameters = args->weight | args->bias, out = job == SGB_SUM ? 0 : args->out;
    const bool alike =
        (!out || args->out_type == args->type) && (!parameters || args->parameter_type == args->type);
    const int form =
        form_of(args->type, alike && args->length % RUN == 0, args->x | args->grad | out | parameters);
    const Share share = share_team(args, most_threads(job, form));
    SgbStep step;
    launch.depth = share.depth;
    start_job(&step, &launch, job, form, share.threads, share.across);
    step.shared_bytes += 4 * step.block[1]; // the teams' totals
    step.grid[0] = (uint32_t)sgb_ceil_div(launch.row.rows, step.block[1]);
    sgb_emit(sink, SGB_FAMILY_ROWS, &step);
}

static void emit_pass(SgbSink *sink, SgbRowLaunch launch, const Choice *choice) {
    const SgbRowArgs *args = &launch.row;
    int job = args->operation <= SGB_MEAN              ? FOLD_SUMS
              : args->operation == SGB_WEIGHT_GRADIENT ? FOLD_WEIGHTS
                                                       : FOLD_ANY;
    for (int level = 0; launch.classes != 1; level++) {
        const Share share = share_fold(args, level ? launch.classes : args->length, choice->in_one_fold);
        SgbStep step;
        launch.from = launch.partials;
        launch.from_classes = launch.classes;
        launch.partials = sink->workspace + choice->partials[level % 2];
        launch.classes = share.classes;
        launch.depth = share.depth;
        const int form = form_of(level ? SGB_F32 : args->type, job != FOLD_ANY && args->inner % RUN == 0,
                                 level ? launch.from : args->x | args->grad);
        start_job(&step, &launch, job, form, share.across, share.threads);
        step.grid[0] = (uint32_t)count_fold_blocks(args, share);
        sgb_emit(sink, SGB_FAMILY_ROWS, &step);
        job = FOLD_SUMS;
        launch.squared = false;
    }
}

void sgb_emit_rows(SgbSink *sink, const void *problem, const void *choice) {
    const SgbRowProblem *p = problem;
    const Choice *chosen = choice;
    for (const SgbRowArgs *args = p->parts; args < p->parts + p->count; args++) {
        SgbRowLaunch launch = {*args, p->squared, .states = sink->workspace + chosen->states};
        SgbStep step;
        if (args == p->parts && chosen->by_teams) {
            emit_teams(sink, launch);
            continue;
        }
        for (; launch.pass < sgb_row_passes(args->operation); launch.pass++)
            emit_pass(sink, launch, chosen);
        if (has_results(args) && args->length) {
            sgb_start_step(&step, SLOT_RESULTS, &launch, sizeof launch);
            sgb_spread_over_cells(&step, 1, args->rows, args->length);
            sgb_emit(sink, SGB_FAMILY_ROWS, &step);
        }
    }
}
