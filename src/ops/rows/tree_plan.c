// Picks the kernels of contract 2's row operations, and launches them.
#include <stdio.h>

#include "ops/rows/rows.h"
#include "rows/tree.h"

// A job is a team for an operation, or a fold. It has a slot for each form: any 16-bit type, any f32, and
// then whole runs of each type.
enum { FOLD_SUMS = SGB_WEIGHT_GRADIENT, FOLD_WEIGHTS, FOLD_ANY, JOBS };
enum { ANY_16, ANY_F32, WHOLE, FORMS = WHOLE + 3 };
enum { SLOT_RESULTS = SGB_FIRST_TREE_SLOT + FORMS * JOBS };
_Static_assert(SLOT_RESULTS + 1 == SGB_ROW_SLOTS, "the op counts them");

// The deepest levels of a team fill 96 KiB of shared memory at most.
enum {
    RUN = 8,
    THREADS = 256,
    TEAM = 512,
    MOST_DEPTH = 5,
    LARGE_TEAM = 1024,
    LARGE_DEPTH = 3,
    FOLD_DEPTH = 2
};

// With offsets in the workspace, which the parts use in turn. So do successive folds the two partials.
typedef struct {
    bool by_teams; // the first part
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

bool sgb_describe_tree(int slot, SgbKernelSpec *spec) {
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
    const int job = (slot - SGB_FIRST_TREE_SLOT) / FORMS, form = (slot - SGB_FIRST_TREE_SLOT) % FORMS;
    const bool teams = job < FOLD_SUMS;
    sgb_start_spec(spec, SGB_FAMILY_ROWS, slot, "tree_results",
                   slot == SLOT_RESULTS ? "rows/tree_results.cu"
                   : teams              ? "rows/tree_teams.cu"
                                        : "rows/tree_folds.cu");
    if (slot == SLOT_RESULTS || !NAMES[job] || (job == FOLD_ANY && form >= WHOLE))
        return slot == SLOT_RESULTS;
    snprintf(spec->info.name, sizeof spec->info.name, "tree_%s_%s", NAMES[job], FORM_NAMES[form]);
    sgb_name_variant(spec, sgb_row_variants[teams ? SGB_BY_TEAMS : SGB_BY_FOLDS], "");
    spec->info.threads = teams ? most_threads(job, form) : THREADS;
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

// How threads share sums: `threads` for each, which leave `classes` of it and fold 4 << depth terms each.
typedef struct {
    int64_t threads, classes;
    int depth;
} Share;

static int depth_for(int64_t terms) {
    return __builtin_ctzll((uint64_t)sgb_max(terms / 4, 1));
}

static Share share_team(const SgbRowArgs *args, int most) {
    const int64_t runs = sgb_power_of_two_from(sgb_ceil_div(args->length, RUN));
    const bool large = most == LARGE_TEAM && runs / LARGE_TEAM <= 4 << LARGE_DEPTH;
    const int64_t threads = sgb_min(sgb_max(runs / 4, sgb_min(runs, 4)), large ? LARGE_TEAM : TEAM);
    return (Share){threads, 1, depth_for(runs / threads)};
}

static Share share_fold(const SgbRowArgs *args, int64_t length) {
    const int64_t terms = sgb_power_of_two_from(length), items = args->rows * sgb_ceil_div(args->inner, RUN);
    const int64_t most = THREADS / sgb_min(sgb_power_of_two_from(items), 8), each = 4 << FOLD_DEPTH;
    const int64_t threads = terms > most * each ? 8 : sgb_min(sgb_max(terms / 4, 1), most);
    const int64_t classes = sgb_max(terms / threads / each, 1);
    return (Share){threads, classes, depth_for(terms / threads / classes)};
}

static bool suits_teams(const SgbRowArgs *args) {
    return args->inner == 1 && args->operation != SGB_WEIGHT_GRADIENT &&
           share_team(args, TEAM).depth <= MOST_DEPTH && args->rows <= SGB_MAX_UNITS;
}

// A few long rows leave most of the GPU idle under teams.
static bool prefers_teams(const SgbDevice *device, const SgbRowArgs *args) {
    return suits_teams(args) && (share_team(args, TEAM).depth <= (args->operation > SGB_MEAN ? 3 : 1) ||
                                 4 * args->rows >= device->multiprocessors);
}

int32_t sgb_choose_tree(SgbPlanner *planner, const SgbRowProblem *p, void *choice) {
    const uint64_t forced = planner->force.variants;
    Choice *chosen = choice;
    *chosen = (Choice){forced ? forced == 1U << SGB_BY_TEAMS : prefers_teams(planner->device, p->parts)};
    if (forced && (chosen->by_teams ? !suits_teams(p->parts) : forced != 1U << SGB_BY_FOLDS))
        return sgb_uncovered(&planner->force, "this operation of contract 2");
    int64_t bytes[2] = {0};
    for (const SgbRowArgs *args = p->parts + chosen->by_teams; args < p->parts + p->count; args++) {
        int64_t classes = share_fold(args, args->length).classes;
        if (sgb_times(args->rows, sgb_ceil_div(classes * args->inner, RUN)) > SGB_MAX_UNITS)
            return sgb_uncovered(&planner->force, "%" PRId64 " rows of %" PRId64 " x %" PRId64, args->rows,
                                 args->length, args->inner);
        for (int i = 0; i < 2 && classes > 1; i++, classes = share_fold(args, classes).classes)
            bytes[i] = sgb_max(bytes[i], 4 * args->rows * classes * args->inner);
    }
    if (!chosen->by_teams && p->parts->operation > SGB_MEAN && p->parts->operation != SGB_WEIGHT_GRADIENT)
        chosen->states = sgb_reserve(planner, p->parts->rows * (int64_t)sizeof(SgbRowState));
    for (int i = 0; i < 2; i++)
        chosen->partials[i] = sgb_reserve(planner, bytes[i]);
    return SGB_OK;
}

// `whole` is whether the sizes and types allow whole runs.
static int form_of(int type, bool whole, uint64_t addresses) {
    return whole && addresses % 16 == 0 ? WHOLE + type : type == SGB_F32;
}

static void start_job(SgbStep *step, const SgbTreeArgs *tree, int job, int form, int64_t across,
                      int64_t down) {
    sgb_start_step(step, SGB_FIRST_TREE_SLOT + FORMS * job + form, tree, sizeof *tree);
    step->block[0] = (uint32_t)across;
    step->block[1] = (uint32_t)down;
    step->shared_bytes = (uint32_t)(sgb_max(tree->depth, 1) * across * down * RUN * 4);
}

static void emit_teams(SgbSink *sink, SgbTreeArgs tree) {
    const SgbRowArgs *args = &tree.row;
    const int job = args->operation == SGB_MEAN ? SGB_SUM : args->operation;
    const uint64_t parameters = args->weight | args->bias, out = job == SGB_SUM ? 0 : args->out;
    const bool alike =
        (!out || args->out_type == args->type) && (!parameters || args->parameter_type == args->type);
    const int form =
        form_of(args->type, alike && args->length % RUN == 0, args->x | args->grad | out | parameters);
    const Share share = share_team(args, most_threads(job, form));
    SgbStep step;
    tree.depth = share.depth;
    start_job(&step, &tree, job, form, share.threads, sgb_ceil_div(128, share.threads));
    step.shared_bytes += 4 * step.block[1]; // the teams' totals
    step.grid[0] = (uint32_t)sgb_ceil_div(tree.row.rows, step.block[1]);
    sgb_emit(sink, SGB_FAMILY_ROWS, &step);
}

static void emit_pass(SgbSink *sink, SgbTreeArgs tree, const Choice *choice) {
    const SgbRowArgs *args = &tree.row;
    int job = args->operation <= SGB_MEAN              ? FOLD_SUMS
              : args->operation == SGB_WEIGHT_GRADIENT ? FOLD_WEIGHTS
                                                       : FOLD_ANY;
    for (int level = 0; tree.classes != 1; level++) {
        const Share share = share_fold(args, level ? tree.classes : args->length);
        SgbStep step;
        tree.from = tree.partials;
        tree.from_classes = tree.classes;
        tree.partials = sink->workspace + choice->partials[level % 2];
        tree.classes = share.classes;
        tree.depth = share.depth;
        const int form = form_of(level ? SGB_F32 : args->type, job != FOLD_ANY && args->inner % RUN == 0,
                                 level ? tree.from : args->x | args->grad);
        start_job(&step, &tree, job, form, THREADS / share.threads, share.threads);
        step.grid[0] = (uint32_t)sgb_ceil_div(args->rows * sgb_ceil_div(share.classes * args->inner, RUN),
                                              step.block[0]);
        sgb_emit(sink, SGB_FAMILY_ROWS, &step);
        job = FOLD_SUMS;
        tree.squared = false;
    }
}

void sgb_emit_tree(SgbSink *sink, const SgbRowProblem *p, const void *choice) {
    const Choice *chosen = choice;
    for (const SgbRowArgs *args = p->parts; args < p->parts + p->count; args++) {
        SgbTreeArgs tree = {*args, p->squared, .states = sink->workspace + chosen->states};
        SgbStep step;
        if (args == p->parts && chosen->by_teams) {
            emit_teams(sink, tree);
            continue;
        }
        for (; tree.pass < sgb_tree_passes(args->operation); tree.pass++)
            emit_pass(sink, tree, chosen);
        if (args->operation > SGB_MEAN && args->operation != SGB_WEIGHT_GRADIENT && args->length) {
            sgb_start_step(&step, SLOT_RESULTS, &tree, sizeof tree);
            sgb_spread_over_cells(&step, 1, args->rows, args->length);
            sgb_emit(sink, SGB_FAMILY_ROWS, &step);
        }
    }
}
