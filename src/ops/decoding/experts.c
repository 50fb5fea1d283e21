// A few tokens' experts, as two launches of projections and one that mixes their results.
#include <stdlib.h>

#include "gated/args.h"
#include "ops/decoding/decoding.h"

enum { WIDEST = 1 << 20 };

typedef struct {
    SgbProjectChoice gate, down;
    SgbExpertsRoom room;
} Choice;
SGB_CHOICE(Choice);

static int32_t check_numbers(const SgbExperts *e) {
    SGB_TRY(sgb_check_dtype("dtype", e->dtype));
    SGB_TRY(sgb_check_tier(SGB_TIER_TENSOR, e->dtype));
    SGB_TRY(sgb_check_dtype("weights_dtype", e->weights_dtype));
    SGB_TRY(sgb_check_choice("activation", e->activation, 0, SGB_ACTIVATIONS - 1, "an SGB_ACTIVATION_"));
    SGB_TRY(sgb_check_reserved(e->reserved | e->reserved_too));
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

int32_t sgb_check_mixture(const SgbExperts *e, int term_bytes, SgbExpertsProblem *problem,
                          SgbOutline *outline) {
    SGB_TRY(check_numbers(e));
    const int32_t k = (int32_t)e->k, n = (int32_t)e->n, experts = (int32_t)e->experts,
                  top_k = (int32_t)e->top_k;
    outline->guarantee = sgb_fixed_order(SGB_TIER_TENSOR, e->dtype);
    *problem = (SgbExpertsProblem){
        {{.x = e->x, .rows = e->rows, .length = k, .type = e->dtype},
         {{.weight = e->gate_up, .n = n}, {.weight = e->gate_up + (uint64_t)term_bytes * n * k, .n = n}},
         .activation = e->activation,
         .routing = {e->indices, experts, top_k, 2 * n}},
        {{.rows = e->rows, .length = n, .type = e->dtype},
         {{.weight = e->down, .n = k}},
         .activation = SGB_NOT_GATED,
         .settled = 1,
         .routing = {e->indices, experts, top_k, k}},
        {e->out, e->indices, e->weights, e->residual, 0, (int32_t)e->rows, k, experts, top_k, e->dtype,
         e->weights_dtype}};
    SGB_TRY(sgb_reads(outline, matrix("x", e->x, 2, e->rows, k)));
    SGB_TRY(sgb_reads(outline, matrix("gate_up", e->gate_up, term_bytes, 2L * experts * n, k)));
    SGB_TRY(sgb_reads(outline, matrix("down", e->down, term_bytes, e->experts * k, n)));
    SGB_TRY(sgb_check_aligned(outline));
    SGB_TRY(sgb_reads(outline, matrix("indices", e->indices, 8, e->rows, top_k)));
    SGB_TRY(
        sgb_reads(outline, matrix("weights", e->weights, sgb_type_size(e->weights_dtype), e->rows, top_k)));
    SGB_TRY(sgb_reads(outline, matrix("residual", e->residual, 2, e->residual ? e->rows : 0, k)));
    return sgb_writes(outline, matrix("out", e->out, 2, e->rows, k));
}

int32_t sgb_check_experts(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbExperts *e = descriptor;
    if (e->format || e->gate_up_scales || e->down_scales)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "a format and scales are for sgb_fp8_experts");
    return sgb_check_mixture(e, 2, problem, outline);
}

static SgbProjectArgs on_one_row(SgbProjectArgs args, uint64_t x, uint64_t out) {
    args.norm.x = x, args.norm.rows = 1, args.layers[0].out = out;
    return args;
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

int32_t sgb_cpu_mixture(const SgbCpu *cpu, const SgbExpertsProblem *p, SgbCpuLayers gate, SgbCpuLayers down) {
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
            status = sgb_cpu_projections(
                cpu, on_one_row(p->gate, p->gate.norm.x + 2 * (uint64_t)(row * mix->k), hidden), expert,
                gate);
            if (status == SGB_OK)
                status = sgb_cpu_projections(
                    cpu, on_one_row(p->down, hidden, (uintptr_t)(results + i * mix->k)), expert, down);
        }
        mix_row(mix, row, (uintptr_t)results);
    }
    free(results);
    return status;
}

int32_t sgb_cpu_experts(const SgbCpu *cpu, const void *problem) {
    return sgb_cpu_mixture(cpu, problem, sgb_cpu_dense_layers, sgb_cpu_dense_layers);
}

SgbExpertsRoom sgb_reserve_for_experts(SgbPlanner *planner, const SgbExpertsProblem *p) {
    const uint64_t hidden = sgb_reserve(planner, 2 * sgb_rows_of_x(&p->down) * p->down.norm.length);
    return (SgbExpertsRoom){hidden, sgb_reserve(planner, 2LL * p->mix.rows * p->mix.top_k * p->mix.k)};
}

void sgb_place_experts(SgbExpertsProblem *p, uint64_t workspace, SgbExpertsRoom room) {
    p->down.norm.x = p->gate.layers[0].out = workspace + room.hidden;
    p->mix.results = p->down.layers[0].out = workspace + room.results;
}

int32_t sgb_choose_experts(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbExpertsProblem *p = problem;
    Choice *chosen = choice;
    SGB_TRY(sgb_choose_project(planner, &p->gate, &chosen->gate));
    SGB_TRY(sgb_choose_project(planner, &p->down, &chosen->down));
    chosen->room = sgb_reserve_for_experts(planner, p);
    return SGB_OK;
}

void sgb_emit_mix(SgbSink *sink, uint32_t family, int slot, const SgbMixArgs *mix) {
    SgbStep step;
    sgb_start_step(&step, slot, mix, sizeof *mix);
    step.support = true;
    step.block[0] = SGB_MIXING_THREADS;
    step.grid[0] = (uint32_t)sgb_ceil_div(mix->k, SGB_MIXING_THREADS);
    step.grid[1] = (uint32_t)mix->rows;
    sgb_emit(sink, family, &step);
}

void sgb_emit_experts(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    SgbExpertsProblem p = *(const SgbExpertsProblem *)problem;
    sgb_place_experts(&p, sink->workspace, chosen->room);
    sgb_emit_project(sink, &p.gate, &chosen->gate);
    sgb_emit_project(sink, &p.down, &chosen->down);
    sgb_emit_mix(sink, SGB_FAMILY_DECODING, SGB_MIX_SLOT, &p.mix);
}
