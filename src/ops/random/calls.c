// Random numbers and dropout: the entry points, the CPU's loops and the launches.
#include "sgemm_bi/random.h"

#include "cpu/runs.h"
#include "random/args.h"
#include "runtime/operation.h"

_Static_assert(SGB_NORMAL == SGB_RANDOM_NORMAL && SGB_EXPONENTIAL == SGB_RANDOM_EXPONENTIAL,
               "kernels and callers number the distributions alike");

enum { SLOT_DROPOUT = SGB_DISTRIBUTIONS };

static int32_t check_parameters(const SgbRandom *r) {
    if (r->distribution == SGB_RANDOM_INTEGERS && r->least > r->most)
        return sgb_fail(SGB_ERR_INVALID_ARG, "least is %" PRId64 ", but most is %" PRId64, r->least, r->most);
    const char *needed =
        r->distribution == SGB_RANDOM_UNIFORM && !(r->p <= r->q && isfinite(r->q - r->p))
            ? "finite ends in order"
        : r->distribution == SGB_RANDOM_NORMAL && !(r->q >= 0)     ? "a deviation that is not negative"
        : r->distribution == SGB_RANDOM_EXPONENTIAL && !(r->p > 0) ? "a rate above 0"
        : r->distribution == SGB_RANDOM_BERNOULLI && !(r->p >= 0 && r->p <= 1) ? "a probability from 0 to 1"
                                                                               : NULL;
    return needed ? sgb_fail(SGB_ERR_INVALID_ARG, "p is %g and q is %g, but the distribution needs %s", r->p,
                             r->q, needed)
                  : SGB_OK;
}

static uint64_t count_true_words(float probability) {
    return (uint64_t)(probability * 0x1p32F);
}

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbRandom *r = descriptor;
    const bool truths = r->distribution == SGB_RANDOM_BERNOULLI,
               integers = r->distribution == SGB_RANDOM_INTEGERS;
    SGB_TRY(sgb_check_choice("distribution", r->distribution, 0, SGB_RANDOM_EXPONENTIAL, "an SGB_RANDOM_"));
    SGB_TRY(truths     ? sgb_check_choice("dtype", r->dtype, SGB_BOOL, SGB_BOOL, "SGB_BOOL")
            : integers ? sgb_check_choice("dtype", r->dtype, SGB_I64, SGB_I64, "SGB_I64")
                       : sgb_check_dtype("dtype", r->dtype));
    SGB_TRY(sgb_check_not_negative("count", r->count));
    SGB_TRY(check_parameters(r));
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    const uint64_t range = truths ? count_true_words(r->p) : (uint64_t)r->most - (uint64_t)r->least + 1;
    *(SgbRandomArgs *)problem =
        (SgbRandomArgs){r->out,   r->seed, r->count, (uint64_t)r->least, range,          r->distribution,
                        r->dtype, r->p,    r->q,     r->positions,       r->seed_address};
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("positions", r->positions, 8, r->count)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("seed_address", r->seed_address, 8, 1)));
    return sgb_writes(outline, sgb_matrix_region("out", r->out,
                                                 truths     ? 1
                                                 : integers ? 8
                                                            : sgb_type_size(r->dtype),
                                                 1, r->count, 0));
}

static int32_t check_dropout(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbDropout *d = descriptor;
    SgbDropoutArgs *args = problem;
    SGB_TRY(sgb_check_dtype("dtype", d->dtype));
    SGB_TRY(sgb_check_reserved(d->reserved));
    SGB_TRY(sgb_check_not_negative("count", d->count));
    if (!(d->keep >= 0 && d->keep <= 1))
        return sgb_fail(SGB_ERR_INVALID_ARG, "keep is %g, which is no probability", d->keep);
    const int size = sgb_type_size(d->dtype);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *args = (SgbDropoutArgs){
        {d->mask, d->seed, d->count, .range = count_true_words(d->keep), .seed_address = d->seed_address},
        d->out,
        d->x,
        d->dtype,
        d->scale};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("x", d->x, size, 1, d->count, 0)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("seed_address", d->seed_address, 8, 1)));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("mask", d->mask, 1, 1, d->count, 0)));
    return sgb_writes(outline, sgb_matrix_region("out", d->out, size, 1, d->count, 0));
}

static inline void draw_run(uint64_t seed, int64_t first, uint32_t draw, uint32_t *words) {
    for (int i = 0; i < SGB_CPU_RUN / 4; i++) {
        const SgbWords drawn = sgb_draw(seed, first / 4 + i, draw);
        for (int j = 0; j < 4; j++)
            words[4 * i + j] = drawn.at[j];
    }
}

static void fill_run(const void *problem, int64_t run) {
    const SgbRandomArgs args = *(const SgbRandomArgs *)problem;
    const int64_t first = run * SGB_CPU_RUN, size = sgb_type_size(args.type);
    const int count = (int)sgb_min(args.count - first, SGB_CPU_RUN);
    uint32_t words[SGB_CPU_RUN], more[SGB_CPU_RUN];
    float values[SGB_CPU_RUN];
    draw_run(args.seed, first, 0, words);
    switch (args.distribution) {
    case SGB_INTEGERS:
        draw_run(args.seed, first, 1, more);
        for (int i = 0; i < count; i++)
            ((uint64_t *)sgb_pointer(args.out))[first + i] = sgb_integer(&args, words[i], more[i]);
        return;
    case SGB_BERNOULLI:
        for (int i = 0; i < count; i++)
            ((unsigned char *)sgb_pointer(args.out))[first + i] = words[i] < args.range;
        return;
    case SGB_EXPONENTIAL:
        draw_run(args.seed, first, 1, more);
        for (int i = 0; i < SGB_CPU_RUN; i++)
            values[i] = sgb_exponential(args.p, words[i], more[i]);
        break;
    case SGB_NORMAL:
        for (int i = 0; i < SGB_CPU_RUN; i += 2) {
            values[i] = sgb_normal(args.p, args.q, words[i], words[i + 1], 0.0);
            values[i + 1] = sgb_normal(args.p, args.q, words[i], words[i + 1], 1.0);
        }
        break;
    default:
        for (int i = 0; i < SGB_CPU_RUN; i++)
            values[i] = sgb_uniform(args.type, args.p, args.q, words[i]);
    }
    sgb_store_run(args.type, args.out + (uint64_t)(first * size), size, count, values);
}

static void fill_by_position(const void *problem, int64_t run) {
    const SgbRandomArgs args = *(const SgbRandomArgs *)problem;
    for (int64_t i = run * SGB_CPU_RUN; i < sgb_min((run + 1) * SGB_CPU_RUN, args.count); i++)
        sgb_draw_at_position(&args, args.distribution, args.seed, i);
}

static void drop_out_run(const void *problem, int64_t run) {
    const SgbDropoutArgs args = *(const SgbDropoutArgs *)problem;
    const int64_t first = run * SGB_CPU_RUN, size = sgb_type_size(args.type);
    const int count = (int)sgb_min(args.mask.count - first, SGB_CPU_RUN);
    unsigned char *mask = sgb_pointer(args.mask.out + (uint64_t)first);
    uint32_t words[SGB_CPU_RUN];
    float values[SGB_CPU_RUN];
    draw_run(args.mask.seed, first, 0, words);
    sgb_load_run(args.type, args.x + (uint64_t)(first * size), size, count, values);
    for (int i = 0; i < count; i++) {
        mask[i] = words[i] < args.mask.range;
        values[i] = sgb_dropped_out(&args, values[i], words[i]);
    }
    sgb_store_run(args.type, args.out + (uint64_t)(first * size), size, count, values);
}

SGB_FUSED_TASK(drop_out_run)
SGB_FUSED_TASK(fill_run)
SGB_FUSED_TASK(fill_by_position)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    SgbRandomArgs args = *(const SgbRandomArgs *)problem;
    args.seed = sgb_seed(&args);
    sgb_cpu_for(cpu, sgb_ceil_div(args.count, SGB_CPU_RUN), 4 * SGB_CPU_RUN,
                args.positions ? fill_by_position_for(cpu) : fill_run_for(cpu), &args);
    return SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbRandomArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, args->distribution, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, 1, sgb_ceil_div(args->count, args->positions ? 1 : 8));
    sgb_emit(sink, SGB_FAMILY_RANDOM, &step);
}

static int32_t drop_out_on_cpu(const SgbCpu *cpu, const void *problem) {
    SgbDropoutArgs args = *(const SgbDropoutArgs *)problem;
    args.mask.seed = sgb_seed(&args.mask);
    sgb_cpu_for(cpu, sgb_ceil_div(args.mask.count, SGB_CPU_RUN), 4 * SGB_CPU_RUN, drop_out_run_for(cpu),
                &args);
    return SGB_OK;
}

static void emit_dropout(SgbSink *sink, const void *problem, const void *choice) {
    const SgbDropoutArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, SLOT_DROPOUT, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, 1, sgb_ceil_div(args->mask.count, 8));
    sgb_emit(sink, SGB_FAMILY_RANDOM, &step);
}

static int count_slots(void) {
    return SLOT_DROPOUT + 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[] = {"random_uniform",  "random_normal",      "random_bernoulli",
                                        "random_integers", "random_exponential", "dropout"};
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_RANDOM, slot, NAMES[slot],
                   slot == SLOT_DROPOUT ? "random/dropout.cu" : "random/random.cu");
    sgb_define(spec, "DISTRIBUTION", slot);
    return true;
}

SGB_DESCRIPTOR(SgbRandom, force, offsetof(SgbRandom, force), .out = 1, .positions = 1, .seed_address = 1);
SGB_OPERATION(random, SgbRandom, SgbRandomArgs, SGB_FAMILY_RANDOM, check, on_cpu, NULL, emit);
SGB_DESCRIPTOR(SgbDropout, reserved, 0, .out = 1, .x = 1, .mask = 1, .seed_address = 1);
SGB_OPERATION(dropout, SgbDropout, SgbDropoutArgs, SGB_FAMILY_RANDOM, check_dropout, drop_out_on_cpu, NULL,
              emit_dropout);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_random_op = {"random", SGB_FAMILY_RANDOM, &kernels,
                             (const SgbOperation *const[]){&random_operation, &dropout_operation, NULL}};
