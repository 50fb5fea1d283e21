// A few tokens' experts, as two launches of projections and one that mixes their results.
#include <stdlib.h>

#include "gated/args.h"
#include "ops/decoding/decoding.h"

enum { WIDEST = 1 << 20 };

typedef struct {
    SgbProjectChoice gate, down;
    uint64_t hidden, results; // in the workspace
} Choice;
SGB_CHOICE(Choice);

static int32_t check_numbers(const SgbExperts *e) {
    SGB_TRY(sgb_check_dtype("dtype", e->dtype));
    SGB_TRY(sgb_check_tier(SGB_TIER_TENSOR, e->dtype));
    SGB_TRY(sgb_check_dtype("weights_dtype", e->weights_dtype));
    SGB_TRY(sgb_check_choice("activation", e->activation, 0, SGB_ACTIVATIONS - 1, "an SGB_ACTIVATION_"));
    SGB_TRY(sgb_check_reserved(e->reserved));
    SGB_TRY(sgb_check_not_negative("rows", e->rows));
    SGB_TRY(sgb_check_width("k", e->k, 8, WIDEST));
    SGB_TRY(sgb_check_width("n", e->n, 8, WIDEST));
    SGB_TRY(sgb_check_routing(e->experts, e->top_k));
    return e->rows > SGB_PROJECTED_ROWS
               ? sgb_fail(SGB_ERR_UNCOVERED, "%" PRId64 " rows are more than %d; use the grouped GEMM",
                          e->rows, SGB_PROJECTED_ROWS)
               : SGB_OK;
}

static SgbRegion matrix(const char *name, uint64_t base, int size, int64_t rows, int64_t columns) {
    return sgb_matrix_region(name, base, size, rows, columns, columns);
}

int32_t sgb_check_experts(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbExperts *e = descriptor;
    SGB_TRY(check_numbers(e));
    const int32_t k = (int32_t)e->k, n = (int32_t)e->n, experts = (int32_t)e->experts,
                  top_k = (int32_t)e->top_k;
    outline->guarantee = sgb_fixed_order(SGB_TIER_TENSOR, e->dtype);
    *(SgbExpertsProblem *)problem =
        (SgbExpertsProblem){{{.x = e->x, .rows = e->rows, .length = k, .type = e->dtype},
                             {{.weight = e->gate_up, .n = n}, {.weight = e->gate_up + 2ULL * n * k, .n = n}},
                             .activation = e->activation,
                             .routing = {e->indices, experts, top_k, 2 * n}},
                            {{.rows = e->rows, .length = n, .type = e->dtype},
                             {{.weight = e->down, .n = k}},
                             .activation = SGB_NOT_GATED,
                             .settled = 1,
                             .routing = {e->indices, experts, top_k, k}},
                            {e->out, e->indices, e->weights, e->residual, 0, (int32_t)e->rows, k, experts,
                             top_k, e->dtype, e->weights_dtype}};
    SGB_TRY(sgb_reads(outline, matrix("x", e->x, 2, e->rows, k)));
    SGB_TRY(sgb_reads(outline, matrix("gate_up", e->gate_up, 2, 2L * experts * n, k)));
    SGB_TRY(sgb_reads(outline, matrix("down", e->down, 2, e->experts * k, n)));
    SGB_TRY(sgb_check_aligned(outline));
    SGB_TRY(sgb_reads(outline, matrix("indices", e->indices, 8, e->rows, top_k)));
    SGB_TRY(
        sgb_reads(outline, matrix("weights", e->weights, sgb_type_size(e->weights_dtype), e->rows, top_k)));
    SGB_TRY(sgb_reads(outline, matrix("residual", e->residual, 2, e->residual ? e->rows : 0, k)));
    return sgb_writes(outline, matrix("out", e->out, 2, e->rows, k));
}

// One expert's layers on one row.
static int32_t project_row(const SgbCpu *cpu, SgbProjectArgs args, int64_t expert, uint64_t x, uint64_t out) {
    args.norm.x = x, args.norm.rows = 1, args.layers[0].out = out;
    for (int i = 0; i < 2; i++)
        args.layers[i].weight += 2 * (uint64_t)(expert * args.routing.pitch * args.norm.length);
    return sgb_cpu_project(cpu, &args);
}

// `results` has zeros where the row names no expert.
static void mix_row(const SgbMixArgs *mix, int64_t row, uint64_t results) {
    for (int64_t column = 0, place = row * mix->k; column < mix->k; column++, place++) {
        float terms[SGB_MOST_CHOSEN] = {0};
        for (int64_t i = 0; i < mix->top_k; i++)
            terms[i] =
                sgb_weighted(mix, mix->type, sgb_row_value(mix->type, results, i * mix->k + column, 0.0F),
                             sgb_row_value(mix->weight_type, mix->weights, row * mix->top_k + i, 0.0F));
        sgb_store(mix->type, mix->out + 2 * (uint64_t)place,
                  sgb_mixed(mix, mix->type, terms, sgb_row_value(mix->type, mix->residual, place, 0.0F)));
    }
}

int32_t sgb_cpu_experts(const SgbCpu *cpu, const void *problem) {
    const SgbExpertsProblem *p = problem;
    const SgbMixArgs *mix = &p->mix;
    const size_t count = (size_t)mix->top_k * (size_t)mix->k;
    uint16_t *results = malloc(sizeof *results * (count + (size_t)p->down.norm.length));
    if (!results)
        return sgb_fail(SGB_ERR_NO_MEMORY, "%s", "no memory for the experts' results");
    const uint64_t hidden = (uintptr_t)(results + count);
    int32_t status = SGB_OK;
    for (int64_t row = 0; row < mix->rows && status == SGB_OK; row++) {
        memset(results, 0, sizeof *results * count);
        for (int64_t i = 0; i < mix->top_k && status == SGB_OK; i++) {
            const int64_t expert = ((const int64_t *)sgb_pointer(mix->indices))[row * mix->top_k + i];
            if (expert < 0 || expert >= mix->experts)
                continue;
            status = project_row(cpu, p->gate, expert, p->gate.norm.x + 2 * (uint64_t)(row * mix->k), hidden);
            if (status == SGB_OK)
                status = project_row(cpu, p->down, expert, hidden, (uintptr_t)(results + i * mix->k));
        }
        mix_row(mix, row, (uintptr_t)results);
    }
    free(results);
    return status;
}

int32_t sgb_choose_experts(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbExpertsProblem *p = problem;
    Choice *chosen = choice;
    SGB_TRY(sgb_choose_project(planner, &p->gate, &chosen->gate));
    SGB_TRY(sgb_choose_project(planner, &p->down, &chosen->down));
    chosen->hidden = sgb_reserve(planner, 2 * sgb_most_in_use(&p->gate) * p->mix.rows * p->down.norm.length);
    chosen->results = sgb_reserve(planner, 2LL * p->mix.rows * p->mix.top_k * p->mix.k);
    return SGB_OK;
}

void sgb_emit_experts(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    SgbExpertsProblem p = *(const SgbExpertsProblem *)problem;
    SgbStep step;
    p.down.norm.x = p.gate.layers[0].out = sink->workspace + chosen->hidden;
    p.mix.results = p.down.layers[0].out = sink->workspace + chosen->results;
    sgb_emit_project(sink, &p.gate, &chosen->gate);
    sgb_emit_project(sink, &p.down, &chosen->down);
    sgb_start_step(&step, SGB_MIX_SLOT, &p.mix, sizeof p.mix);
    step.support = true;
    step.block[0] = SGB_MIXING_THREADS;
    step.grid[0] = (uint32_t)sgb_ceil_div(p.mix.k, SGB_MIXING_THREADS);
    step.grid[1] = (uint32_t)p.mix.rows;
    sgb_emit(sink, SGB_FAMILY_DECODING, &step);
}
