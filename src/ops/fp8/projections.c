// The fused projections and experts in FP8, on a GPU and on the CPU.
#include "ops/fp8/fp8.h"

// A longer row would take too much of the shared memory.
enum { LONGEST_RESIDENT = 16384 };

typedef SgbFp8ProjectChoice Choice;
SGB_CHOICE(Choice);

typedef struct {
    Choice gate, down;
    SgbExpertsRoom room;
} ExpertsChoice;
SGB_CHOICE(ExpertsChoice);

SgbFp8Projections sgb_fp8_projections(SgbProjectArgs args, SgbProjectScales scales) {
    const SgbRowArgs *x = &args.norm;
    SgbEncodingArgs input = sgb_plain_encoding(x->x, x->type, sgb_rows_of_x(&args), x->length, x->length);
    input.from = *x;
    input.settled = args.settled;
    for (int i = 0; i < SGB_MOST_LAYERS; i++) {
        scales.layers[i].bias = args.layers[i].bias;
        args.layers[i].bias = 0;
    }
    return (SgbFp8Projections){input, args, scales};
}

static int32_t multiply(const SgbCpu *cpu, const SgbProjectArgs *args, int index, int64_t expert,
                        const void *context) {
    const SgbProjectScales *scales = context;
    const SgbRowArgs *x = &args->norm;
    const SgbLayerArgs *layer = &args->layers[index];
    SgbFp8Problem p = {sgb_plain_encoding(x->x, x->type, x->rows, x->length, x->length),
                       {sgb_row_major(layer->out, x->type, layer->n),
                        .weights = layer->weight + (uint64_t)(expert * args->routing.pitch * x->length),
                        scales->layers[index], .parts = 1}};
    p.gemm.layer.scales += 4 * (uint64_t)(expert * scales->matrices * sgb_scales_of_matrix(&p.gemm.layer));
    return sgb_cpu_fp8_product(cpu, &p);
}

int32_t sgb_cpu_fp8_project(const SgbCpu *cpu, const void *problem) {
    const SgbFp8Projections *p = problem;
    return sgb_cpu_projections(cpu, p->args, 0, (SgbCpuLayers){multiply, &p->scales});
}

int32_t sgb_cpu_fp8_experts(const SgbCpu *cpu, const void *problem) {
    const SgbFp8Experts *p = problem;
    return sgb_cpu_mixture(cpu, &p->experts, (SgbCpuLayers){multiply, &p->gate},
                           (SgbCpuLayers){multiply, &p->down});
}

int sgb_fp8_projection_variant(const SgbPlanner *planner, const SgbProjectArgs *args) {
    int best = -1;
    int64_t least = INT64_MAX;
    for (int i = 0; i < sgb_fp8_variant_count; i++) {
        if (sgb_fp8_variants[i].rows || !sgb_fp8_allows(planner, i))
            continue;
        const int64_t cost = sgb_projections_cost(planner->device, *args, &sgb_fp8_variants[i].tile);
        if (cost < least)
            best = i, least = cost;
    }
    return best;
}

int32_t sgb_choose_fp8_project(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbFp8Projections *p = problem;
    const SgbRowArgs *x = &p->args.norm;
    Choice *chosen = choice;
    SGB_TRY(sgb_choose_fp8_encode(planner, &p->input, NULL));
    *chosen = (Choice){sgb_fp8_projection_variant(planner, &p->args)};
    if (chosen->variant < 0)
        return sgb_uncovered(&planner->force, "%s", "these projections");
    chosen->resident = !p->input.to.codes && !p->args.routing.indices && x->rows == 1 && x->x % 16 == 0 &&
                       x->length <= LONGEST_RESIDENT;
    if (!p->input.to.codes && !chosen->resident)
        chosen->activations = sgb_reserve(planner, sgb_activation_bytes(&p->input.to));
    return SGB_OK;
}

void sgb_emit_fp8_project(SgbSink *sink, const void *problem, const void *choice) {
    const Choice *chosen = choice;
    const SgbProjectVariant *v = &sgb_fp8_variants[chosen->variant].tile;
    SgbFp8Projections p = *(const SgbFp8Projections *)problem;
    SgbRowArgs *x = &p.args.norm;
    SgbProjectLayout layout = {v, 1, 0, v->step / SGB_FP8_BLOCK * SGB_STAGED_SCALE_BYTES};
    SgbStep step;
    if (chosen->resident) {
        const int64_t values = sgb_resident_bytes(v, x), terms = sgb_round_up(x->length, v->step);
        p.scales.codes_at = (int32_t)(SGB_RESIDENT_AT + values + 8L * SGB_NORM_THREADS);
        layout.resident_bytes = values + 8L * SGB_NORM_THREADS + terms + 4 * terms / SGB_FP8_BLOCK;
    } else {
        if (!p.input.to.codes) {
            sgb_place_activations(&p.input.to, sink->workspace + chosen->activations);
            p.input.leads = true;
            sgb_emit_fp8_encode(sink, &p.input, NULL);
        }
        p.scales.x = p.input.to;
        x->x = p.input.to.codes;
        x->weight = 0;
    }
    SgbTmaProjectArgs all = {.args = p.args};
    sgb_start_projections(&step, sink->device, &layout, &all);
    memcpy(step.args + offsetof(SgbFp8ProjectArgs, scales), &p.scales, sizeof p.scales);
    step.slot = SGB_FP8_VARIANT_SLOTS + 2 * chosen->variant + x->type - SGB_BF16;
    sgb_emit(sink, SGB_FAMILY_FP8, &step);
}

_Static_assert(sizeof(SgbFp8ProjectArgs) <= SGB_MAX_ARGS_BYTES, "a step holds them");

int32_t sgb_choose_fp8_experts(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbFp8Experts *p = problem;
    const SgbFp8Projections gate = sgb_fp8_projections(p->experts.gate, p->gate),
                            down = sgb_fp8_projections(p->experts.down, p->down);
    ExpertsChoice *chosen = choice;
    SGB_TRY(sgb_choose_fp8_project(planner, &gate, &chosen->gate));
    SGB_TRY(sgb_choose_fp8_project(planner, &down, &chosen->down));
    chosen->room = sgb_reserve_for_experts(planner, &p->experts);
    return SGB_OK;
}

void sgb_emit_fp8_experts(SgbSink *sink, const void *problem, const void *choice) {
    const ExpertsChoice *chosen = choice;
    SgbFp8Experts p = *(const SgbFp8Experts *)problem;
    sgb_place_experts(&p.experts, sink->workspace, chosen->room);
    const SgbFp8Projections gate = sgb_fp8_projections(p.experts.gate, p.gate),
                            down = sgb_fp8_projections(p.experts.down, p.down);
    sgb_emit_fp8_project(sink, &gate, &chosen->gate);
    sgb_emit_fp8_project(sink, &down, &chosen->down);
    sgb_emit_mix(sink, SGB_FAMILY_FP8, SGB_FP8_MIX_SLOT, &p.experts.mix);
}
