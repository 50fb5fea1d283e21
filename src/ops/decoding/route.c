// Routing: its checks, its launch, and what the CPU does.
#include "ops/decoding/decoding.h"

int32_t sgb_check_routing(int64_t experts, int64_t top_k) {
    if (experts < 1 || experts > SGB_MOST_EXPERTS)
        return sgb_fail(SGB_ERR_INVALID_ARG, "experts is %" PRId64 ", not from 1 to %d", experts,
                        SGB_MOST_EXPERTS);
    if (top_k < 1 || top_k > sgb_min(experts, SGB_MOST_CHOSEN))
        return sgb_fail(SGB_ERR_INVALID_ARG, "top_k is %" PRId64 ", not from 1 to %" PRId64, top_k,
                        sgb_min(experts, SGB_MOST_CHOSEN));
    return SGB_OK;
}

int32_t sgb_check_route(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbRoute *r = descriptor;
    SGB_TRY(sgb_check_dtype("dtype", r->dtype));
    SGB_TRY(sgb_check_dtype("weights_dtype", r->weights_dtype));
    SGB_TRY(sgb_check_choice("normalize", r->normalize, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_reserved(r->reserved));
    SGB_TRY(sgb_check_not_negative("rows", r->rows));
    SGB_TRY(sgb_check_routing(r->experts, r->top_k));
    if (r->rows > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED, "%" PRId64 " rows are more than one call covers", r->rows);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, r->dtype);
    *(SgbRouteArgs *)problem =
        (SgbRouteArgs){r->weights,        r->indices, r->logits,        r->rows,     (int32_t)r->experts,
                       (int32_t)r->top_k, r->dtype,   r->weights_dtype, r->normalize};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("logits", r->logits, sgb_type_size(r->dtype), r->rows,
                                                 r->experts, r->experts)));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("indices", r->indices, 8, r->rows, r->top_k, r->top_k)));
    return sgb_writes(outline, sgb_matrix_region("weights", r->weights, sgb_type_size(r->weights_dtype),
                                                 r->rows, r->top_k, r->top_k));
}

static void route_row(const void *problem, int64_t row) {
    const SgbRouteArgs *args = problem;
    float values[SGB_MOST_EXPERTS], sums[SGB_MOST_EXPERTS] = {0}, top = -SGB_INFINITY;
    float weights[SGB_MOST_CHOSEN] = {0}, terms[SGB_MOST_CHOSEN] = {0};
    uint32_t ranks[SGB_MOST_EXPERTS] = {0};
    for (int i = 0; i < args->experts; i++) {
        values[i] = sgb_row_value(args->type, args->logits, row * args->experts + i, 0.0F);
        top = sgb_fmax(top, values[i]);
    }
    for (int i = 0; i < args->experts; i++)
        sums[i] = values[i] = sgb_exp(values[i] - (top + 0.0F));
    for (int half = SGB_MOST_EXPERTS / 2; half; half /= 2)
        for (int i = 0; i < half; i++)
            sums[i] += sums[i + half];
    for (int i = 0; i < args->experts; i++)
        ranks[i] = sgb_rank_of(values[i] * (1.0F / sums[0]));
    for (int choice = 0; choice < args->top_k; choice++) {
        int best = 0;
        for (int i = 1; i < args->experts; i++)
            best = ranks[i] > ranks[best] ? i : best;
        ((int64_t *)sgb_pointer(args->indices))[row * args->top_k + choice] = best;
        terms[choice] = weights[choice] = sgb_from_bits(ranks[best] - 1);
        ranks[best] = 0;
    }
    const float total = args->normalize ? sgb_sum_few(terms, SGB_MOST_CHOSEN) : 1.0F;
    for (int i = 0; i < args->top_k; i++)
        sgb_store(args->weight_type,
                  args->weights + (uint64_t)((row * args->top_k + i) * sgb_type_size(args->weight_type)),
                  weights[i] / total);
}

int32_t sgb_cpu_route(const SgbCpu *cpu, const void *problem) {
    const SgbRouteArgs *args = problem;
    sgb_cpu_for(cpu, args->rows, 512 + 32L * args->experts, route_row, args);
    return SGB_OK;
}

void sgb_emit_route(SgbSink *sink, const void *problem, const void *choice) {
    const SgbRouteArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, SGB_ROUTE_SLOT, args, sizeof *args);
    step.block[0] = 32;
    step.grid[0] = (uint32_t)args->rows;
    sgb_emit(sink, SGB_FAMILY_DECODING, &step);
}
