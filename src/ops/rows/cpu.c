// The row operations on the CPU. A task folds runs of a row, or of some columns of its inner
// dimension. Padding is left out, since it could change only the sign of a zero, which the total loses.
#include "base/interrupt.h"
#include "cpu/runs.h"
#include "ops/rows/rows.h"
#include "rows/args.h"

// In floats. Runs are taken out of order, which memory serves better if they are long.
enum { RUN = 2048, STACK = 6 * RUN };
enum { MOST_DEPTH = 63 };
enum { CACHED = 1 << 22 }; // elements, up to which prefetching costs more than it saves
enum { LEAST_PARTS = 8, MOST_PARTS = 32, LONG_SUM = 1 << 18 };

// No operation has both a gradient and a bias.
enum { X, WEIGHT, GRAD, BIAS = GRAD, ARRAYS };

// A run of f32 is read where it lies, and any other from a copy.
typedef struct {
    SGB_CPU_ALIGNED float copies[ARRAYS][RUN];
    const float *runs[ARRAYS];
    int count;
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
    const bool backward = operation >= SGB_SUM_BACK;
    const uint64_t bases[ARRAYS] = {args->x, args->weight, backward ? args->grad : args->bias};
    const bool used[ARRAYS] = {true, weighs(operation, results),
                               backward || (operation == SGB_LAYER && results)};
    e->count = count;
#pragma GCC unroll 1 // the loads are most of this file's code
    for (int i = 0; i < ARRAYS; i++) {
        const bool parameter = i == WEIGHT || (i == BIAS && !backward);
        e->runs[i] = used[i] ? view(parameter ? args->parameter_type : args->type, bases[i],
                                    parameter ? column : index, count, i == WEIGHT, e->copies[i])
                             : e->runs[X];
    }
}

static inline SgbRowElement element_at(int operation, bool results, const Elements *e, int i) {
    return (SgbRowElement){e->runs[X][i], operation >= SGB_SUM_BACK ? e->runs[GRAD][i] : 0.0F,
                           weighs(operation, results) ? e->runs[WEIGHT][i] : 1.0F};
}

// NOLINTBEGIN(clang-analyzer-core.CallAndMessage): it cannot tell that a fold fills what it reads
// Joins the terms of two runs, of which the second may be shorter.
static inline void term_loop(int operation, int pass, int squared, const SgbRowState states[2],
                             const Elements e[2], float *restrict terms) {
    const SgbRowState low = states[0], high = states[1];
    const int both = e[1].count, count = e[0].count;
    for (int i = 0; i < both; i++)
        terms[i] = sgb_row_join(
            sgb_row_finds_maximum(operation, pass),
            sgb_row_term(operation, pass, squared, &low, element_at(operation, false, e, i)),
            sgb_row_term(operation, pass, squared, &high, element_at(operation, false, e + 1, i)));
    for (int i = both; i < count; i++)
        terms[i] = sgb_row_term(operation, pass, squared, &low, element_at(operation, false, e, i));
}

static inline void result_loop(int operation, int type, const SgbRowArgs *args, SgbRowState state,
                               const Elements *e, int count, float *restrict results) {
    for (int i = 0; i < count; i++)
        results[i] = sgb_row_result(operation, type, args, &state, element_at(operation, true, e, i),
                                    e->runs[BIAS][i]);
}

// Each gets its own copy of those loops, with constants that let them be vectorised.
// clang-format off
#define EACH_WITH_RESULTS(CASE) \
    CASE(SGB_RMS) CASE(SGB_LAYER) CASE(SGB_SOFTMAX) CASE(SGB_LOG_SOFTMAX) \
    CASE(SGB_RMS_BACK) CASE(SGB_LAYER_BACK) CASE(SGB_SOFTMAX_BACK) CASE(SGB_LOG_SOFTMAX_BACK)
// clang-format on

static inline void find_terms(int operation, int pass, int squared, const SgbRowState states[2],
                              const Elements e[2], float *restrict terms) {
#define TERMS(OPERATION)                                                                                     \
    SGB_UNROLL for (int each = 0; each < 3; each++) if (operation == (OPERATION) && pass == each &&          \
                                                        each < sgb_row_passes(OPERATION))                    \
        term_loop(OPERATION, each, squared, states, e, terms);
    EACH_WITH_RESULTS(TERMS)
    TERMS(SGB_SUM)
    TERMS(SGB_WEIGHT_GRADIENT)
}

static inline void find_results(const SgbRowArgs *args, SgbRowState state, const Elements *e, int count,
                                float *restrict results) {
#define RESULTS(OPERATION)                                                                                   \
    if (args->operation == (OPERATION) && args->normalised_type == SGB_TYPE_F32)                             \
        result_loop(OPERATION, SGB_TYPE_F32, args, state, e, count, results);
    EACH_WITH_RESULTS(RESULTS)
    if (args->normalised_type == SGB_TYPE_BF16)
        result_loop(SGB_RMS, SGB_TYPE_BF16, args, state, e, count, results);
    if (args->normalised_type == SGB_TYPE_F16)
        result_loop(SGB_RMS, SGB_TYPE_F16, args, state, e, count, results);
}

static inline void join(int maximum, const float *restrict terms, int count, float *restrict sums) {
    for (int i = 0; i < count; i++)
        sums[i] = sgb_row_join(maximum, sums[i], terms[i]);
}

// For runs of any lengths. It gives the longer one's.
static inline int merge(int maximum, const float *restrict terms, int count, float *restrict sums, int held) {
    join(maximum, terms, (int)sgb_min(count, held), sums);
    if (count > held)
        memcpy(sums + held, terms + held, sizeof *sums * (size_t)(count - held));
    return (int)sgb_max(count, held);
}

static uint64_t next_reversed(uint64_t number, uint64_t count) {
    uint64_t bit = count / 2;
    for (; number & bit; bit /= 2)
        number ^= bit;
    return number | bit;
}

// A sum's positions are taken `classes` at a time, and its inner dimension `columns` at a time.
typedef struct {
    SgbRowArgs row;
    int operation, squared; // a mean is a sum here
    int classes, columns, parts;
    uint64_t pairs; // of runs in a part; a power of two
    bool prefetches;
} Job;

// Some columns of a row.
typedef struct {
    int64_t row, first;
    int columns;
} Strip;

// Some positions of a strip. Its elements are adjacent.
typedef struct {
    int64_t position, index;
    int count;
} Run;

static inline Run find_run(const Job *job, Strip strip, int64_t number) {
    const SgbRowArgs *args = &job->row;
    const int64_t position = sgb_min(number * job->classes, args->length);
    return (Run){position, (strip.row * args->length + position) * args->inner + strip.first,
                 (int)sgb_min(args->length - position, job->classes) * strip.columns};
}

static inline Run run_of_pair(const Job *job, Strip strip, int64_t part, uint64_t pair, int half) {
    return find_run(job, strip, (int64_t)(pair + half * job->pairs) * job->parts + part);
}

static inline void prefetch(const SgbRowArgs *args, Run run) {
    const int size = sgb_type_size(args->type);
    for (int byte = 0; byte < run.count * size; byte += SGB_CACHE_LINE)
        __builtin_prefetch(sgb_pointer(args->x + (uint64_t)(run.index * size + byte)), 0, 2);
}

// Folds the runs whose numbers are `part` modulo the parts, and gives the number of values that are left. In
// bit-reversed order the pairs meet like the carries of a counter. A strip of one pair is loaded only once.
static inline int fold_runs(const Job *job, int pass, Strip strip, SgbRowState state, int64_t part,
                            Elements e[2], float *restrict sums) {
    const int maximum = sgb_row_finds_maximum(job->operation, pass), width = job->classes * strip.columns;
    const bool once = job->pairs == 1;
    const int loads = once && pass ? 0 : 2;
    SGB_CPU_ALIGNED float stack[STACK];
    int counts[MOST_DEPTH + 1], count = 0;
    for (uint64_t done = 0, pair = 0; done < job->pairs; done++) {
        const uint64_t next = next_reversed(pair, job->pairs);
        SgbRowState states[2] = {state, state};
#pragma GCC unroll 1
        for (int i = 0; i < loads; i++) {
            const Run run = run_of_pair(job, strip, part, pair, i);
            if (job->prefetches && next && !pass)
                prefetch(&job->row, run_of_pair(job, strip, part, next, i));
            load_elements(job->operation, once, &job->row, run.index, run.position, run.count, e + i);
            if (job->operation == SGB_WEIGHT_GRADIENT && run.count)
                states[i] = sgb_row_start(job->operation, &job->row, run.position);
        }
        pair = next;
        const int top = __builtin_ctzll(done + 1);
        float *restrict terms = done + 1 == job->pairs ? sums : stack + (ptrdiff_t)top * width;
        find_terms(job->operation, pass, job->squared, states, e, terms);
        count = e[0].count;
        for (int level = 0; level < top; level++)
            count = merge(maximum, stack + (ptrdiff_t)level * width, counts[level], terms, count);
        counts[top] = count;
    }
    return count;
}

// Leaves each column's total in `sums`.
static inline void fold_classes(int maximum, const Job *job, int columns, int count, float *sums) {
    enum { FEW = 16 };
    sgb_fill_run(sgb_row_padding(maximum), job->classes * columns - count, sums + count);
    int half = job->classes * columns / 2;
    for (; half >= (columns > 1 ? columns : 2 * FEW); half /= 2)
        join(maximum, sums + half, half, sums);
#pragma GCC unroll 5 // which spares a short row the cost of starting loops
    for (int few = FEW; few > 0; few /= 2)
        if (columns == 1 && few <= half)
            join(maximum, sums + few, few, sums);
}

static inline void end_pass(const Job *job, int pass, Strip strip, int count, float *sums,
                            SgbRowState *state) {
    const SgbRowArgs *args = &job->row;
    const int ending = job->operation == SGB_WEIGHT_GRADIENT ? SGB_SUM : args->operation;
    fold_classes(sgb_row_finds_maximum(job->operation, pass), job, strip.columns, count, sums);
    for (int i = 0; i < strip.columns; i++) {
        sgb_row_end_pass(ending, pass, args, sums[i], state);
        if (pass + 1 == sgb_row_passes(job->operation))
            sgb_row_store_once(ending, args, strip.row * args->inner + strip.first + i, state);
    }
}

static inline void write_results(const Job *job, Strip strip, SgbRowState state, Elements e[2],
                                 float *values) {
    const SgbRowArgs *args = &job->row;
    const int64_t size = sgb_type_size(args->out_type);
    for (int64_t number = 0; number * job->classes < args->length; number++) {
        const Run run = find_run(job, strip, number);
        if (job->pairs > 1)
            load_elements(job->operation, true, args, run.index, run.position, run.count, e);
        find_results(args, state, job->pairs > 1 ? e : e + number, run.count, values);
        sgb_store_run(args->out_type, args->out + (uint64_t)(run.index * size), size, run.count, values);
    }
}

static void run_task(const void *problem, int64_t task) {
    const Job *job = problem;
    const int64_t inner = job->row.inner,
                  across = inner > job->columns ? sgb_ceil_div(inner, job->columns) : 1,
                  row = across > 1 ? task / across : task, first = (task - row * across) * job->columns;
    const Strip strip = {row, first, (int)sgb_min(inner - first, job->columns)};
    const bool reduces = job->operation == SGB_SUM || job->operation == SGB_WEIGHT_GRADIENT;
    SgbRowState state = sgb_row_start(reduces ? SGB_SUM : job->operation, &job->row, strip.row);
    SGB_CPU_ALIGNED float values[RUN];
    Elements e[2];
#pragma GCC unroll 1
    for (int pass = 0; pass < sgb_row_passes(job->operation); pass++)
        end_pass(job, pass, strip, fold_runs(job, pass, strip, state, 0, e, values), values, &state);
    if (!reduces)
        write_results(job, strip, state, e, values);
}
// NOLINTEND(clang-analyzer-core.CallAndMessage)

SGB_FUSED_TASK(run_task)

typedef struct {
    Job job;
    Strip strip;
    float *sums; // [parts, classes, columns]
} SharedSum;

static void run_part(const void *problem, int64_t part) {
    const SharedSum *sum = problem;
    Job job = sum->job;
    Elements e[2];
    job.operation = SGB_SUM; // as a constant, it leaves the other operations' loops out
    fold_runs(&job, 0, sum->strip, (SgbRowState){0}, part, e, sum->sums + part * job.classes * job.columns);
}

SGB_FUSED_TASK(run_part)

// For a few long rows, which would leave threads idle. Every part has a whole run.
static void share_sums(const SgbCpu *cpu, const Job *job) {
    const SgbRowArgs *args = &job->row;
    const int width = job->classes * job->columns;
    SGB_CPU_ALIGNED float sums[LEAST_PARTS * RUN];
    for (int64_t row = 0; row < args->rows; row++) {
        const SharedSum sum = {*job, {row, 0, job->columns}, sums};
        sgb_cpu_for(cpu, job->parts, args->length * args->inner / job->parts, run_part_for(cpu), &sum);
        if (sgb_interrupted())
            return;
        for (int half = job->parts / 2; half > 0; half /= 2)
            join(false, sums + (ptrdiff_t)half * width, half * width, sums);
        end_pass(job, 0, sum.strip, width, sums, &(SgbRowState){0});
    }
}

// The widest runs of which there is room for one at each level, and for one of each part.
static void choose_runs(Job *job, int64_t most_columns) {
    const SgbRowArgs *args = &job->row;
    for (int width = (int)sgb_min(RUN, LEAST_PARTS * RUN / job->parts);; width /= 2) {
        job->columns = (int)sgb_min(most_columns, width);
        job->classes = 1;
        while (job->operation != SGB_WEIGHT_GRADIENT && 2 * job->classes * args->inner <= width &&
               job->columns == args->inner && 2 * job->classes < args->length)
            job->classes *= 2;
        job->pairs =
            (uint64_t)sgb_power_of_two_from(sgb_ceil_div(args->length, 2L * job->parts * job->classes));
        if (__builtin_ctzll(job->pairs) * job->classes * job->columns <= STACK)
            return;
    }
}

// A row of the gradient of a sum or a mean.
static void spread_row(const void *problem, int64_t row) {
    const SgbRowArgs *args = problem;
    const SgbRowState state = sgb_row_start(args->operation, args, row);
    const int64_t size = sgb_type_size(args->out_type);
    SGB_CPU_ALIGNED float values[SGB_CPU_RUN];
    sgb_fill_run(sgb_row_result(args->operation, SGB_TYPE_F32, args, &state, (SgbRowElement){0}, 0),
                 (int)sgb_min(args->length, SGB_CPU_RUN), values);
    for (int64_t column = 0; column < args->length; column += SGB_CPU_RUN)
        sgb_store_run(args->out_type, args->out + (uint64_t)((row * args->length + column) * size), size,
                      (int)sgb_min(args->length - column, SGB_CPU_RUN), values);
}

int32_t sgb_cpu_rows(const SgbCpu *cpu, const void *problem) {
    const SgbRowProblem *p = problem;
    if (sgb_row_spreads(p->parts->operation)) {
        sgb_cpu_for(cpu, p->parts->rows, 32 + p->parts->length, spread_row, p->parts);
        return SGB_OK;
    }
    const int64_t parts = sgb_min(sgb_power_of_two_from(sgb_max(cpu->threads, LEAST_PARTS)), MOST_PARTS);
    for (const SgbRowArgs *args = p->parts; args < p->parts + p->count; args++) {
        const bool shared = args->operation <= SGB_MEAN && args->rows < cpu->threads &&
                            args->inner <= SGB_CPU_RUN && args->length * args->inner >= LONG_SUM;
        Job job = {*args, args->operation == SGB_MEAN ? SGB_SUM : args->operation, p->squared,
                   .parts = shared ? (int)parts : 1,
                   .prefetches = sgb_times(args->rows, args->length * args->inner) > CACHED};
        const int64_t strips = sgb_ceil_div(cpu->threads, sgb_max(args->rows, 1));
        choose_runs(&job,
                    sgb_min(args->inner, sgb_max(sgb_ceil_div(args->inner, 16 * strips) * 16, SGB_CPU_RUN)));
        if (shared)
            share_sums(cpu, &job);
        else
            sgb_cpu_for(cpu, args->rows * sgb_ceil_div(args->inner, job.columns),
                        32 + args->length * job.columns, run_task_for(cpu), &job);
    }
    return SGB_OK;
}
