// The fused row operations on the CPU, where a norm is its separate steps.
#include <stdlib.h>

#include "cpu/runs.h"
#include "ops/fused_rows/fused_rows.h"

enum { LONGEST = 8192 };

// out = rope(the terms, added in turn), on a norm's rows.
typedef struct {
    const SgbFusedNormArgs *args;
    uint64_t out, terms[SGB_NORM_TERMS];
    bool rotates;
} Step;

static void combine_row(const void *problem, int64_t row) {
    const Step *step = problem;
    const SgbFusedNormArgs *args = step->args;
    const int type = args->row.type, length = (int)args->row.length, half = length / 2;
    const int backward = args->row.operation >= SGB_SUM_BACK;
    const uint64_t start = (uint64_t)(2 * row * length);
    float sums[LONGEST], more[LONGEST];
    sgb_load_run(type, step->terms[0] + start, 2, length, sums);
    for (int term = 1; term < SGB_NORM_TERMS && step->terms[term]; term++) {
        sgb_load_run(type, step->terms[term] + start, 2, length, more);
        for (int i = 0; i < length; i++)
            sums[i] = sgb_rounded_to(type, sums[i] + more[i]);
    }
    for (int i = 0; step->rotates && i < length; i++) {
        const uint64_t tables = sgb_table_offset(args, row);
        more[i] = sgb_rotated(type, i >= half, backward, sums[i], sums[i ^ half],
                              sgb_row_value(type, args->cos + tables, i, 0.0F),
                              sgb_row_value(type, args->sin + tables, backward ? i ^ half : i, 0.0F));
    }
    sgb_store_run(type, step->out + start, 2, length, step->rotates ? more : sums);
}

// The forward pass's result, from its statistics.
static void normalise_row(const void *problem, int64_t row) {
    const SgbRowArgs *args = problem;
    const SgbRowState state = sgb_row_start(args->operation, args, row);
    for (int64_t i = 0; i < args->length; i++) {
        const SgbRowElement element = {sgb_row_value(args->type, args->x, row * args->length + i, 0.0F), 0.0F,
                                       sgb_row_value(args->type, args->weight, i, 1.0F)};
        sgb_row_store(args, row * args->length + i,
                      sgb_row_result(args->operation - SGB_SUM_BACK, args->normalised_type, args, &state,
                                     element, sgb_row_value(args->type, args->bias, i, 0.0F)));
    }
}

SGB_FUSED_TASK(combine_row)
SGB_FUSED_TASK(normalise_row)

static void combine(const SgbCpu *cpu, Step step) {
    sgb_cpu_for(cpu, step.args->row.rows, 2 * step.args->row.length, combine_row_for(cpu), &step);
}

int32_t sgb_cpu_fused_norm(const SgbCpu *cpu, const void *problem) {
    const SgbFusedNormArgs *args = problem;
    SgbRowProblem norm = {{args->row}, 1};
    if (args->addend) {
        combine(cpu, (Step){args, args->sum, {args->row.x, args->addend}});
        norm.parts->x = args->sum;
    }
    SGB_TRY(sgb_cpu_rows(cpu, &norm));
    if (args->cos)
        combine(cpu, (Step){args, args->row.out, {args->row.out}, true});
    return SGB_OK;
}

int32_t sgb_cpu_fused_norm_backward(const SgbCpu *cpu, const void *problem) {
    const SgbFusedNormArgs *args = problem;
    SgbRowArgs row = args->row;
    void *grad = sgb_allocate((size_t)(row.rows * row.length + 1), 2);
    if (!grad)
        return SGB_ERR_NO_MEMORY;
    if (row.out)
        sgb_cpu_for(cpu, row.rows, 2 * row.length, normalise_row_for(cpu), &args->row);
    row.out = args->dx, row.grad = (uintptr_t)grad, row.normalised_type = SGB_TYPE_F32;
    combine(cpu, (Step){args, row.grad, {args->grads[0], args->grads[1], args->grads[2]}, args->cos != 0});
    const SgbRowProblem gradients = sgb_row_gradients(row, args->dparameters[0], args->dparameters[1]);
    const int32_t status = sgb_cpu_rows(cpu, &gradients);
    free(grad);
    if (status == SGB_OK && args->residual_grad)
        combine(cpu, (Step){args, args->dx, {args->dx, args->residual_grad}});
    return status;
}

// Of `count` terms that lie `step` apart, which it spoils.
static inline float fold(float *terms, int count, int step) {
    int half = 1;
    while (2 * half < count)
        half *= 2;
    for (; count > 1; count = half, half /= 2)
        for (int i = 0; i + half < count; i++)
            terms[(ptrdiff_t)i * step] += terms[(ptrdiff_t)(i + half) * step];
    return terms[0] + 0.0F;
}

static inline void load_result(const SgbMixingArgs *args, int64_t offset, int column, int count,
                               float *values) {
    if (offset < 0)
        sgb_fill_run(0.0F, count, values);
    else
        sgb_load_run(args->type, args->results + (uint64_t)(offset + 2LL * column), 2, count, values);
}

static void mix_token(const void *problem, int64_t token) {
    const SgbMixingArgs *args = problem;
    float terms[SGB_MOST_MIXED * SGB_CPU_RUN] = {0};
    for (int column = 0; column < args->length; column += SGB_CPU_RUN) {
        const int count = (int)sgb_min(args->length - column, SGB_CPU_RUN);
        for (int64_t j = 0; j < args->top_k; j++) {
            const float weight =
                sgb_row_value(args->weight_type, args->weights, token * args->top_k + j, 1.0F);
            float *run = terms + j * SGB_CPU_RUN;
            load_result(args, sgb_mixed_offset(args, token * args->top_k + j), column, count, run);
            for (int i = 0; i < count; i++)
                run[i] = sgb_rounded_to(args->weight_type, run[i] * weight);
        }
        for (int64_t j = 1; !args->weights && j < args->top_k; j++)
            for (int i = 0; i < count; i++)
                terms[i] += terms[j * SGB_CPU_RUN + i];
        for (int i = 0; i < count; i++)
            terms[i] = fold(terms + i, args->weights ? args->top_k : 1, SGB_CPU_RUN);
        sgb_store_run(args->type, args->out + (uint64_t)(2 * (token * args->length + column)), 2, count,
                      terms);
    }
}

static void differentiate_choice(const void *problem, int64_t choice) {
    const SgbMixingArgs *args = problem;
    const int64_t offset = sgb_mixed_offset(args, choice);
    const float weight = sgb_row_value(args->weight_type, args->weights, choice, 0.0F);
    const int length = args->length;
    float terms[4 * LONGEST];
    terms[0] = 0.0F; // the compiler cannot tell that a row has elements
    load_result(args, offset, 0, length, terms);
    for (int i = 0; i < length; i++) {
        const float grad = sgb_row_value(args->type, args->grad, choice / args->top_k * length + i, 0.0F);
        terms[i] = sgb_rounded_to(args->weight_type, terms[i] * grad);
        if (offset >= 0)
            sgb_store(args->type, args->out + (uint64_t)(offset + 2LL * i), grad * weight);
    }
    sgb_store(args->weight_type, args->dweights + (uint64_t)(choice * sgb_type_size(args->weight_type)),
              fold(terms, length, 1));
}

int32_t sgb_cpu_mix(const SgbCpu *cpu, const void *problem) {
    const SgbMixingArgs *args = problem;
    if (args->grad)
        sgb_cpu_for(cpu, (int64_t)args->tokens * args->top_k, 4LL * args->length, differentiate_choice, args);
    else
        sgb_cpu_for(cpu, args->tokens, 2LL * args->top_k * args->length, mix_token, args);
    return SGB_OK;
}
