// Bags of embeddings: the checks, the CPU's loops and the launch.
#include "gather/bags.h"

#include "cpu/wide_runs.h"
#include "ops/gather/gather.h"

_Static_assert(SGB_MEAN_OF_BAG == SGB_BAG_MEAN && SGB_MAX_OF_BAG == SGB_BAG_MAX,
               "kernels and callers number them alike");

int32_t sgb_check_bags(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbBags *b = descriptor;
    SGB_TRY(sgb_check_wide_dtype("dtype", b->dtype));
    SGB_TRY(sgb_check_choice("reduction", b->reduction, 0, SGB_BAG_MAX, "an SGB_BAG_"));
    SGB_TRY(sgb_check_choice("has_padding", b->has_padding, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_choice("has_last_offset", b->has_last_offset, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_not_negative("bags", b->bags));
    SGB_TRY(sgb_check_not_negative("terms", b->terms));
    SGB_TRY(sgb_check_not_negative("rows", b->rows));
    SGB_TRY(sgb_check_not_negative("width", b->width));
    SGB_TRY(sgb_check_not_negative("padding", b->padding));
    if ((b->weights && b->reduction != SGB_BAG_SUM) || (b->winners && b->reduction != SGB_BAG_MAX))
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "weights need SGB_BAG_SUM, and winners SGB_BAG_MAX");
    const int size = sgb_wide_size(b->dtype);
    const int64_t offsets = sgb_plus(b->bags, b->has_last_offset);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F64);
    *(SgbBagsArgs *)problem = (SgbBagsArgs){
        b->out,       b->winners, b->table, b->index, b->offsets, b->weights,
        b->bags,      b->terms,   b->rows,  b->width, offsets,    b->has_padding ? b->padding : -1,
        b->reduction, b->dtype};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("table", b->table, size, b->rows, b->width, b->width)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("index", b->index, 8, 1, b->terms, 0)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("offsets", b->offsets, 8, 1, offsets, 0)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("weights", b->weights, size, b->terms)));
    SGB_TRY(sgb_writes(
        outline, sgb_matrix_region("winners", b->winners, 8, b->winners ? b->bags : 0, b->width, b->width)));
    return sgb_writes(outline, sgb_matrix_region("out", b->out, size, b->bags, b->width, b->width));
}

static void reduce_run(const void *problem, int64_t task) {
    const SgbBagsArgs args = *(const SgbBagsArgs *)problem;
    const int64_t across = sgb_ceil_div(args.width, SGB_CPU_RUN), column = task % across * SGB_CPU_RUN,
                  place = task / across * args.width + column;
    const int count = (int)sgb_min(args.width - column, SGB_CPU_RUN);
    const SgbBag bag = sgb_bag(&args, task / across);
    SGB_CPU_ALIGNED double totals[SGB_CPU_RUN], values[SGB_CPU_RUN];
    int64_t winners[SGB_CPU_RUN], terms = 0;
    for (int i = 0; i < count; i++) {
        totals[i] = 0.0;
        winners[i] = -1;
    }
    for (int64_t term = bag.first; term < bag.end; term++) {
        const int64_t row = sgb_bag_row(&args, term);
        const double weight = sgb_bag_weight(&args, term);
        if (row == args.padding)
            continue;
        sgb_load_wide_run(args.type, args.table, row * args.width + column, count, values);
        for (int i = 0; args.reduction != SGB_MAX_OF_BAG && i < count; i++)
            totals[i] = fma(weight, values[i], totals[i]);
        for (int i = 0; args.reduction == SGB_MAX_OF_BAG && i < count; i++) {
            const SgbBagTotal total = sgb_bag_max((SgbBagTotal){totals[i], winners[i]}, term, values[i]);
            totals[i] = total.value;
            winners[i] = total.winner;
        }
        terms++;
    }
    for (int i = 0; i < count; i++)
        totals[i] /= sgb_bag_divisor(&args, terms);
    sgb_store_wide_run(args.type, args.out, place, count, totals);
    if (args.winners)
        memcpy((int64_t *)sgb_pointer(args.winners) + place, winners, sizeof *winners * (size_t)count);
}

SGB_FUSED_TASK(reduce_run)

int32_t sgb_cpu_bags(const SgbCpu *cpu, const void *problem) {
    const SgbBagsArgs *args = problem;
    for (int64_t i = 0; i < args->bags; i++) {
        const char *rule = sgb_bag_misfit(args, i);
        if (rule)
            return sgb_fail(SGB_ERR_INVALID_ARG, "in bag %" PRId64 ", %s", i, rule);
    }
    sgb_cpu_for(cpu, args->bags * sgb_ceil_div(args->width, SGB_CPU_RUN),
                sgb_times(1 + args->terms / args->bags, 8 + sgb_min(args->width, SGB_CPU_RUN)),
                reduce_run_for(cpu), args);
    return SGB_OK;
}

void sgb_emit_bags(SgbSink *sink, const void *problem, const void *choice) {
    const SgbBagsArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, SGB_BAGS_SLOT, args, sizeof *args);
    sgb_spread_over_cells(&step, 1, args->bags, args->width);
    sgb_emit(sink, SGB_FAMILY_GATHER, &step);
}
