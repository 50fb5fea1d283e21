// Scoring and sampling on the CPU. A task takes a row.
#include "cpu/runs.h"
#include "ops/tokens/tokens.h"

enum { RUN = SGB_CPU_RUN, LEVELS = 17 };
_Static_assert(RUN << (LEVELS - 1) >= SGB_MAX_VOCABULARY, "the tree has that many levels of runs");

// Gives the run's length, which is 0 beyond the row.
static inline int load_run(const SgbView *logits, uint64_t row, int vocabulary, int run, float *values) {
    const int count = sgb_between(vocabulary - run * RUN, 0, RUN);
    if (count)
        sgb_load_run(logits->type, row + (uint64_t)(logits->column * run * RUN), logits->column, count,
                     values);
    return count;
}

// A NaN counts as `instead`.
static inline float find_largest(const SgbView *logits, uint64_t row, int vocabulary, float instead) {
    SGB_CPU_ALIGNED float values[RUN], lanes[RUN];
    float largest = -SGB_INFINITY;
    sgb_fill_run(largest, RUN, lanes);
    for (int run = 0, count; (count = load_run(logits, row, vocabulary, run, values)); run++)
        for (int i = 0; i < count; i++)
            lanes[i] = sgb_fmax(lanes[i], values[i] != values[i] ? instead : values[i]);
    for (int i = 0; i < RUN; i++)
        largest = sgb_fmax(largest, lanes[i]);
    return largest;
}

// Taken in bit-reversed order, runs meet on the tree like the carries of a counter.
static void score_row(const void *problem, int64_t number) {
    const SgbLogProbArgs *args = problem;
    const uint64_t row = sgb_logits_of(args, (uint32_t)number);
    const float temperature = sgb_temperature_of(args, (uint32_t)number);
    const float centre =
        find_largest(&args->logits, row, args->vocabulary, -SGB_INFINITY) / temperature + 0.0F;
    const int depth = __builtin_ctzll((uint64_t)sgb_power_of_two_from(sgb_ceil_div(args->vocabulary, RUN)));
    SGB_CPU_ALIGNED float levels[LEVELS][RUN];
    for (int done = 0; done >> depth == 0; done++) {
        const int top = __builtin_ctz((unsigned)done + 1);
        float *restrict terms = levels[top];
        int run = 0;
        for (int bit = 0; bit < depth; bit++)
            run = 2 * run + (done >> bit & 1);
        const int count = load_run(&args->logits, row, args->vocabulary, run, terms);
        sgb_divide_all(terms, count, temperature);
        for (int i = 0; i < count; i++)
            terms[i] = sgb_exp(terms[i] - centre);
        sgb_fill_run(0.0F, RUN - count, terms + count);
        for (int level = 0; level < top; level++)
            for (int i = 0; i < RUN; i++)
                terms[i] += levels[level][i];
    }
    for (int half = RUN / 2; half; half /= 2)
        for (int i = 0; i < half; i++)
            levels[depth][i] += levels[depth][i + half];
    sgb_store_log_prob(args, (uint32_t)number, centre, levels[depth][0]);
}

static void differentiate_row(const void *problem, int64_t number) {
    const SgbLogProbArgs *args = problem;
    const uint64_t row = sgb_logits_of(args, (uint32_t)number);
    const SgbScored scored = sgb_scored(args, (uint32_t)number);
    const int64_t size = args->logits.column;
    SGB_CPU_ALIGNED float values[RUN];
    for (int run = 0, count; (count = load_run(&args->logits, row, args->vocabulary, run, values)); run++) {
        sgb_divide_all(values, count, args->temperature);
        for (int i = 0; i < count; i++)
            values[i] = sgb_logit_gradient(&scored, run * RUN + i, values[i]);
        sgb_divide_all(values, count, args->temperature);
        sgb_fill_run(0.0F, scored.token < 0 ? count : 0, values);
        sgb_store_run(args->logits.type,
                      args->out + (uint64_t)((number * args->vocabulary + (int64_t)run * RUN) * size), size,
                      count, values);
    }
}

SGB_FUSED_TASK(score_row)
SGB_FUSED_TASK(differentiate_row)

int32_t sgb_cpu_log_probs(const SgbCpu *cpu, const void *problem) {
    const SgbLogProbArgs *args = problem;
    sgb_cpu_for(cpu, args->all_rows, RUN + 2L * args->vocabulary,
                args->grad ? differentiate_row_for(cpu) : score_row_for(cpu), args);
    return SGB_OK;
}

typedef struct {
    const SgbSampleArgs *args;
    uint64_t start;
    SgbSampling own;
    float largest;
    uint32_t least_rank; // that is kept
} Row;

static inline float logit_at(const Row *row, int column) {
    return sgb_load(row->args->logits.type, row->start + (uint64_t)(column * row->args->logits.column));
}

static inline uint64_t weight_at(const Row *row, int column) {
    const float x = logit_at(row, column);
    return sgb_rank_of(x) >= row->least_rank ? sgb_token_weight(&row->own, row->largest, x) : 0;
}

static inline uint64_t total_weight(const Row *row) {
    uint64_t total = 0;
    for (int i = 0; i < row->args->vocabulary; i++)
        total += weight_at(row, i);
    return total;
}

static inline void keep(Row *row, uint64_t wanted, bool by_weight) {
    SgbSelection selection = {0, wanted};
    for (int shift = 24; shift >= 32 - 8 * sgb_rank_bytes(row->args->logits.type); shift -= 8) {
        uint64_t sums[SGB_RADIX] = {0};
        for (int i = 0; i < row->args->vocabulary; i++) {
            const uint32_t rank = sgb_rank_of(logit_at(row, i));
            if ((rank ^ selection.rank) >> shift < SGB_RADIX)
                sums[(rank >> shift) % SGB_RADIX] += by_weight ? weight_at(row, i) : 1;
        }
        uint32_t byte = SGB_RADIX - 1;
        for (; byte > 0 && sums[byte] < selection.wanted; byte--)
            selection.wanted -= sums[byte];
        selection.rank |= byte << shift;
    }
    row->least_rank = selection.rank;
}

static void sample_row(const void *problem, int64_t number) {
    const SgbSampleArgs *args = problem;
    Row row = {args, sgb_address(&args->logits, 0, number, 0), sgb_sampling_of(args, number)};
    int token = -1;
    row.largest = find_largest(&args->logits, row.start, args->vocabulary, SGB_INFINITY);
    if (sgb_can_sample(&row.own, row.largest)) {
        if (row.own.top_k)
            keep(&row, (uint64_t)row.own.top_k, false);
        if (row.own.top_p != 0.0F)
            keep(&row, sgb_kept_weight(&row.own, total_weight(&row)), true);
        const uint64_t drawn = sgb_drawn_weight(args, &row.own, number, total_weight(&row));
        for (uint64_t running = 0; running <= drawn && token + 1 < args->vocabulary;)
            running += weight_at(&row, ++token);
    }
    ((int64_t *)sgb_pointer(args->tokens))[number] = token;
}

SGB_FUSED_TASK(sample_row)

int32_t sgb_cpu_sample(const SgbCpu *cpu, const void *problem) {
    const SgbSampleProblem *p = problem;
    sgb_cpu_for(cpu, p->draws.rows, RUN + 32L * p->draws.vocabulary, sample_row_for(cpu), &p->draws);
    return p->scores.out ? sgb_cpu_log_probs(cpu, &p->scores) : SGB_OK;
}
