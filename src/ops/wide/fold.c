// Sums and products in f64, and their running values: the checks, the CPU's loop and the launches.
#include "ops/wide/wide.h"
#include "sgemm_bi/wide.h"

enum { MOST_LEVELS = 14 }; // for any length
enum { COLUMNS = 16 };     // that a CPU's task takes together

int32_t sgb_check_wide_fold(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbWideFold *f = descriptor;
    SGB_TRY(sgb_check_wide_dtype("dtype", f->dtype));
    SGB_TRY(sgb_check_wide_dtype("out_dtype", f->out_dtype));
    SGB_TRY(sgb_check_not_negative("rows", f->rows));
    SGB_TRY(sgb_check_not_negative("length", f->length));
    SGB_TRY(sgb_check_not_negative("inner", f->inner));
    SGB_TRY(sgb_check_choice("multiplies", f->multiplies, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_choice("running", f->running, 0, 1, "a truth value"));
    const int64_t inner = sgb_max(f->inner, 1), row = sgb_times(f->length, inner);
    const int64_t out_row = f->running ? row : inner;
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F64);
    *(SgbWideFoldArgs *)problem = (SgbWideFoldArgs){
        f->out, f->x, 0, f->rows, f->length, inner, f->dtype, f->out_dtype, f->multiplies, f->running};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("x", f->x, sgb_wide_size(f->dtype), f->rows, row, row)));
    return sgb_writes(
        outline, sgb_matrix_region("out", f->out, sgb_wide_size(f->out_dtype), f->rows, out_row, out_row));
}

// Of one column: each level's open group, and the running value before it.
typedef struct {
    double own[MOST_LEVELS], before[MOST_LEVELS];
} Levels;

static void close_group(const SgbWideFoldArgs *args, Levels *l, int level) {
    l->own[level + 1] = sgb_folded(args, l->own[level + 1], l->own[level]);
    l->own[level] = sgb_fold_start(args);
    l->before[level] = sgb_folded(args, l->before[level + 1], l->own[level + 1]);
}

static void fold_group(const SgbWideFoldArgs *args, Levels *l, int64_t first, int64_t count) {
    double own = l->own[0];
    if (args->type == SGB_TYPE_F64 && !args->multiplies &&
        !args->running) { // the usual case, with no branches
        for (int64_t i = 0; i < count; i++)
            own += sgb_load_wide(SGB_TYPE_F64, args->x, first + i * args->inner);
        l->own[0] = own;
        return;
    }
    for (int64_t i = 0, at = first; i < count; i++, at += args->inner) {
        own = sgb_folded(args, own, sgb_load_wide(args->type, args->x, at));
        if (args->running)
            sgb_store_wide(args->out_type, args->out, at, sgb_folded(args, l->before[0], own));
    }
    l->own[0] = own;
}

static void fold_columns(const void *problem, int64_t task) {
    const SgbWideFoldArgs copy = *(const SgbWideFoldArgs *)problem, *args = &copy;
    const int64_t across = sgb_ceil_div(args->inner, COLUMNS), row = task / across;
    const int64_t first = task % across * COLUMNS, count = sgb_min(args->inner - first, COLUMNS);
    Levels levels[COLUMNS];
    for (int64_t j = 0; j < count; j++)
        for (int level = 0; level < MOST_LEVELS; level++)
            levels[j].own[level] = levels[j].before[level] = sgb_fold_start(args);
    for (int64_t start = 0; start < args->length; start += SGB_FOLD_GROUP)
        for (int64_t j = 0; j < count; j++) {
            const int64_t end = sgb_min(start + SGB_FOLD_GROUP, args->length);
            fold_group(args, &levels[j], (row * args->length + start) * args->inner + first + j, end - start);
            for (int64_t level = 0, rest = end; rest % SGB_FOLD_GROUP == 0; level++, rest /= SGB_FOLD_GROUP)
                close_group(args, &levels[j], (int)level);
        }
    for (int64_t j = 0; j < count && !args->running; j++) {
        int level = 0;
        for (int64_t rest = args->length; rest >= SGB_FOLD_GROUP; rest /= SGB_FOLD_GROUP)
            close_group(args, &levels[j], level++);
        sgb_store_wide(args->out_type, args->out, row * args->inner + first + j, levels[j].own[level]);
    }
}

int32_t sgb_cpu_wide_fold(const SgbCpu *cpu, const void *problem) {
    const SgbWideFoldArgs *args = problem;
    sgb_cpu_for(cpu, args->rows * sgb_ceil_div(args->inner, COLUMNS),
                (16 + 2 * args->length) * sgb_min(args->inner, COLUMNS), fold_columns, args);
    return SGB_OK;
}

// Each level's totals, as offsets in the workspace.
typedef struct {
    uint64_t totals[MOST_LEVELS];
    int top;
} Choice;
SGB_CHOICE(Choice);

int32_t sgb_choose_wide_fold(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbWideFoldArgs *args = problem;
    Choice *chosen = choice;
    *chosen = (Choice){0};
    for (int64_t length = args->length; length > SGB_FOLD_GROUP;) {
        length = sgb_fold_groups(length);
        chosen->totals[chosen->top++] = sgb_reserve(planner, 8 * args->rows * length * args->inner);
    }
    return SGB_OK;
}

static void emit_level(SgbSink *sink, const SgbWideFoldArgs *args) {
    SgbStep step;
    sgb_start_step(&step, SGB_WIDE_FOLD_SLOT, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, args->rows, sgb_fold_groups(args->length) * args->inner);
    sgb_emit(sink, SGB_FAMILY_WIDE, &step);
}

// Totals go up the levels, and running values come down again in their place.
void sgb_emit_wide_fold(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    SgbWideFoldArgs levels[MOST_LEVELS] = {*(const SgbWideFoldArgs *)problem};
    for (int i = 0; i < chosen->top; i++) {
        SgbWideFoldArgs up = levels[i], *next = &levels[i + 1];
        *next = levels[i];
        up.out = levels[i].before = next->x = sink->workspace + chosen->totals[i];
        up.out_type = next->type = SGB_TYPE_F64;
        up.running = 0;
        next->length = sgb_fold_groups(up.length);
        if (next->running) {
            next->out = next->x;
            next->out_type = SGB_TYPE_F64;
        }
        emit_level(sink, &up);
    }
    for (int i = chosen->top; i >= (levels[0].running ? 0 : chosen->top); i--)
        emit_level(sink, &levels[i]);
}
