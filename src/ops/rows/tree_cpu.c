// Contract 2's row operations on the CPU. A task folds runs of a row, or of some columns of its inner
// dimension.
#include "base/interrupt.h"
#include "cpu/runs.h"
#include "ops/rows/rows.h"
#include "rows/tree.h"

enum { MOST_DEPTH = 58 }; // for any length
enum { PARTS = 32, LONG_SUM = 1 << 18 };

enum { X, GRAD, WEIGHT, BIAS, ARRAYS };

// A run of f32 is read where it lies, and any other from a copy.
typedef struct {
    const float *runs[ARRAYS];
    float copies[ARRAYS][SGB_CPU_RUN];
} Elements;

static inline const float *view(int type, uint64_t base, int64_t index, int count, float otherwise,
                                float *copy) {
    const uint64_t first = base + (uint64_t)(index * sgb_type_size(type));
    if (base)
        return sgb_view_run(type, first, sgb_type_size(type), count, copy);
    sgb_fill_run(otherwise, count, copy);
    return copy;
}

static inline int weighs(int operation, bool results) {
    return sgb_row_is_norm(operation) && (results || operation >= SGB_SUM_BACK);
}

static inline void load_elements(int operation, bool results, const SgbRowArgs *args, int64_t index,
                                 int64_t column, int count, Elements *e) {
    const uint64_t bases[ARRAYS] = {args->x, args->grad, args->weight, args->bias};
    const bool used[ARRAYS] = {true, operation >= SGB_SUM_BACK, weighs(operation, results),
                               operation == SGB_LAYER && results};
#pragma GCC unroll 1 // the loads are most of this file's code
    for (int i = 0; i < ARRAYS; i++)
        e->runs[i] = used[i] ? view(i < WEIGHT ? args->type : args->parameter_type, bases[i],
                                    i < WEIGHT ? index : column, count, i == WEIGHT, e->copies[i])
                             : e->runs[X];
}

static inline SgbRowElement element_at(int operation, bool results, const Elements *e, int i) {
    return (SgbRowElement){e->runs[X][i], operation >= SGB_SUM_BACK ? e->runs[GRAD][i] : 0.0F,
                           weighs(operation, results) ? e->runs[WEIGHT][i] : 1.0F};
}

// NOLINTBEGIN(clang-analyzer-core.CallAndMessage): it cannot tell that a fold fills what it reads
static inline void term_loop(int operation, int pass, int squared, SgbRowState state, const Elements *e,
                             int count, float *restrict terms) {
    for (int i = 0; i < count; i++)
        terms[i] = sgb_tree_term(operation, pass, squared, &state, element_at(operation, false, e, i));
}

static inline void result_loop(int operation, const SgbRowArgs *args, SgbRowState state, const Elements *e,
                               int count, float *restrict results) {
    for (int i = 0; i < count; i++)
        results[i] =
            sgb_row_result(operation, args, &state, element_at(operation, true, e, i), e->runs[BIAS][i]);
}

// Each gets its own copy of those loops, with constants that let them be vectorised.
// clang-format off
#define EACH_WITH_RESULTS(CASE) \
    CASE(SGB_RMS) CASE(SGB_LAYER) CASE(SGB_SOFTMAX) CASE(SGB_LOG_SOFTMAX) \
    CASE(SGB_RMS_BACK) CASE(SGB_LAYER_BACK) CASE(SGB_SOFTMAX_BACK) CASE(SGB_LOG_SOFTMAX_BACK)
// clang-format on

static inline void find_terms(int operation, int pass, int squared, SgbRowState state, const Elements *e,
                              int count, float *restrict terms) {
#define TERMS(OPERATION)                                                                                     \
    SGB_UNROLL for (int each = 0; each < 3; each++) if (operation == (OPERATION) && pass == each &&          \
                                                        each < sgb_tree_passes(OPERATION))                   \
        term_loop(OPERATION, each, squared, state, e, count, terms);
    EACH_WITH_RESULTS(TERMS)
    TERMS(SGB_SUM)
    TERMS(SGB_WEIGHT_GRADIENT)
}

static inline void find_results(const SgbRowArgs *args, SgbRowState state, const Elements *e, int count,
                                float *restrict results) {
#define RESULTS(OPERATION)                                                                                   \
    if (args->operation == (OPERATION))                                                                      \
        result_loop(OPERATION, args, state, e, count, results);
    EACH_WITH_RESULTS(RESULTS)
}

static inline void join(int maximum, const float *restrict terms, int count, float *restrict sums) {
    for (int i = 0; i < count; i++)
        sums[i] = sgb_tree_join(maximum, sums[i], terms[i]);
}

static uint64_t next_reversed(uint64_t number, uint64_t count) {
    uint64_t bit = count / 2;
    for (; number & bit; bit /= 2)
        number ^= bit;
    return number | bit;
}

// `columns` of a row from `first` on. Narrow ones are taken `classes` positions at a time.
typedef struct {
    int64_t row, first, classes;
    int columns;
} Strip;

// Folds the runs whose numbers are `part` modulo `parts`. In bit-reversed order they meet like the carries of
// a counter.
static inline void fold_runs(int operation, int pass, const SgbTreeArgs *tree, Strip strip, SgbRowState state,
                             int64_t part, int parts, float *restrict sums) {
    const SgbRowArgs *args = &tree->row;
    const int maximum = sgb_row_finds_maximum(operation, pass), width = (int)strip.classes * strip.columns,
              squared = tree->squared;
    const uint64_t runs = (uint64_t)sgb_power_of_two_from(sgb_ceil_div(args->length, parts * strip.classes));
    float stack[MOST_DEPTH][SGB_CPU_RUN];
    Elements e;
    for (uint64_t done = 0, run = 0; done < runs; done++, run = next_reversed(run, runs)) {
        const int64_t position = ((int64_t)run * parts + part) * strip.classes;
        const int count = (int)sgb_min(sgb_max(args->length - position, 0), strip.classes) * strip.columns;
        const int top = __builtin_ctzll(done + 1);
        float *restrict terms = done + 1 == runs ? sums : stack[top];
        if (count) {
            load_elements(operation, false, args,
                          (strip.row * args->length + position) * args->inner + strip.first, position, count,
                          &e);
            if (operation == SGB_WEIGHT_GRADIENT)
                state = sgb_row_start(operation, args, position);
            find_terms(operation, pass, squared, state, &e, count, terms);
        }
        sgb_fill_run(sgb_tree_padding(maximum), width - count, terms + count);
        for (int level = 0; level < top; level++)
            join(maximum, stack[level], width, terms);
    }
}

// Leaves each column's total in `sums`.
static inline void fold_classes(int maximum, int classes, int columns, float *sums) {
    for (int half = classes * columns / 2; half >= columns; half /= 2)
        join(maximum, sums + half, half, sums);
}

static inline void run_strip(int operation, const SgbTreeArgs *tree, Strip strip) {
    const SgbRowArgs *args = &tree->row;
    const bool reduces = operation == SGB_SUM || operation == SGB_WEIGHT_GRADIENT;
    const int ending = !reduces ? operation : args->operation == SGB_MEAN ? SGB_MEAN : SGB_SUM;
    SgbRowState state = sgb_row_start(ending, args, strip.row);
    float values[SGB_CPU_RUN];
    values[0] = 0.0F; // for GCC, which cannot tell that a strip has a column
    Elements e;
#pragma GCC unroll 1
    for (int pass = 0; pass < sgb_tree_passes(operation); pass++) {
        fold_runs(operation, pass, tree, strip, state, 0, 1, values);
        fold_classes(sgb_row_finds_maximum(operation, pass), (int)strip.classes, strip.columns, values);
        for (int i = 0; i < strip.columns; i++) {
            sgb_tree_end_pass(ending, pass, args, values[i], &state);
            if (pass + 1 == sgb_tree_passes(operation))
                sgb_row_store_once(ending, args, strip.row * args->inner + strip.first + i, &state);
        }
    }
    for (int64_t column = 0; !reduces && column < args->length; column += SGB_CPU_RUN) {
        const int64_t index = strip.row * args->length + column, size = sgb_type_size(args->out_type);
        const int count = (int)sgb_min(args->length - column, SGB_CPU_RUN);
        load_elements(operation, true, args, index, column, count, &e);
        find_results(args, state, &e, count, values);
        sgb_store_run(args->out_type, args->out + (uint64_t)(index * size), size, count, values);
    }
}
// NOLINTEND(clang-analyzer-core.CallAndMessage)

static void run_task(const void *problem, int64_t task) {
    const SgbTreeArgs *tree = problem;
    const int64_t inner = tree->row.inner, across = sgb_ceil_div(inner, SGB_CPU_RUN),
                  first = task % across * SGB_CPU_RUN;
    const Strip strip = {task / across, first, tree->classes, (int)sgb_min(inner - first, SGB_CPU_RUN)};
    run_strip(tree->row.operation == SGB_MEAN ? SGB_SUM : tree->row.operation, tree, strip);
}

SGB_FUSED_TASK(run_task)

typedef struct {
    const SgbTreeArgs *tree;
    Strip strip;
    float *sums; // [PARTS, classes, columns]
} SharedSum;

static void run_part(const void *problem, int64_t part) {
    const SharedSum *sum = problem;
    fold_runs(SGB_SUM, 0, sum->tree, sum->strip, (SgbRowState){0}, part, PARTS,
              sum->sums + part * sum->strip.classes * sum->strip.columns);
}

SGB_FUSED_TASK(run_part)

// For a few long rows, which would leave threads idle.
static void share_sums(const SgbCpu *cpu, const SgbTreeArgs *tree) {
    const SgbRowArgs *args = &tree->row;
    float sums[PARTS * SGB_CPU_RUN];
    for (int64_t row = 0; row < args->rows; row++) {
        const SharedSum sum = {tree, {row, 0, tree->classes, (int)args->inner}, sums};
        sgb_cpu_for(cpu, PARTS, args->length * args->inner / PARTS, run_part_for(cpu), &sum);
        if (sgb_interrupted())
            return;
        fold_classes(false, PARTS * (int)tree->classes, (int)args->inner, sums);
        for (int i = 0; i < args->inner; i++) {
            SgbRowState state = {0};
            sgb_tree_end_pass(args->operation, 0, args, sums[i], &state);
            sgb_row_store_once(args->operation, args, row * args->inner + i, &state);
        }
    }
}

void sgb_cpu_tree(const SgbCpu *cpu, const SgbRowProblem *p) {
    for (const SgbRowArgs *args = p->parts; args < p->parts + p->count; args++) {
        SgbTreeArgs tree = {*args, p->squared, .classes = 1};
        while (args->operation != SGB_WEIGHT_GRADIENT && 2 * tree.classes * args->inner <= SGB_CPU_RUN &&
               tree.classes < args->length)
            tree.classes *= 2;
        if (args->operation <= SGB_MEAN && args->rows < cpu->threads && args->inner <= SGB_CPU_RUN &&
            args->length * args->inner >= LONG_SUM)
            share_sums(cpu, &tree);
        else
            sgb_cpu_for(cpu, args->rows * sgb_ceil_div(args->inner, SGB_CPU_RUN),
                        32 + args->length * sgb_min(args->inner, SGB_CPU_RUN), run_task_for(cpu), &tree);
    }
}
