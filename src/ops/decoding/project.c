// The fused projections: their checks, and the separate calls that the CPU makes of them.
#include <stdlib.h>

#include "gated/args.h"
#include "ops/decoding/decoding.h"
#include "ops/dense/cpu.h"
#include "ops/rows/rows.h"

enum { MOST_ROWS = 65535 * SGB_PROJECTED_ROWS, LONGEST = 1 << 28 };

int32_t sgb_check_width(const char *name, int64_t width, int64_t least, int64_t most) {
    return width >= least && width <= most && width % 8 == 0
               ? SGB_OK
               : sgb_fail(SGB_ERR_INVALID_ARG,
                          "%s is %" PRId64 ", not a multiple of 8 from %" PRId64 " to %" PRId64, name, width,
                          least, most);
}

int32_t sgb_check_aligned(const SgbOutline *outline) {
    for (const SgbRegion *r = outline->regions; r < outline->regions + outline->count; r++)
        if (r->base % 16)
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s is not aligned to 16 bytes", r->name);
    return SGB_OK;
}

static int32_t check_numbers(const SgbProject *p) {
    SGB_TRY(sgb_check_dtype("dtype", p->dtype));
    SGB_TRY(sgb_check_tier(SGB_TIER_TENSOR, p->dtype));
    SGB_TRY(sgb_check_choice("gated", p->gated, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_choice("settled", p->settled, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_choice("activation", p->activation, 0, SGB_ACTIVATIONS - 1, "an SGB_ACTIVATION_"));
    SGB_TRY(sgb_check_reserved(p->reserved));
    SGB_TRY(sgb_check_not_negative("rows", p->rows));
    SGB_TRY(sgb_check_width("k", p->k, 8, p->norm.weight ? SGB_MAX_NORMALIZED : LONGEST));
    if (p->gated && (p->second.n != p->first.n || p->second.out || p->third.n))
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s",
                        "a gate takes two layers with one n, and only the first has an out");
    return p->rows > MOST_ROWS
               ? sgb_fail(SGB_ERR_UNCOVERED, "%" PRId64 " rows are more than one call covers", p->rows)
               : SGB_OK;
}

static SgbRegion matrix(const char *name, uint64_t base, int64_t rows, int64_t columns) {
    return sgb_matrix_region(name, base, 2, rows, columns, columns);
}

int32_t sgb_check_projections(const SgbProject *p, int term_bytes, SgbProjectArgs *args,
                              SgbOutline *outline) {
    static const char *const NAMES[][4] = {{"first.n", "first.weight", "first.bias", "first.out"},
                                           {"second.n", "second.weight", "second.bias", "second.out"},
                                           {"third.n", "third.weight", "third.bias", "third.out"}};
    const SgbProjection *const layers[] = {&p->first, &p->second, &p->third};
    SGB_TRY(check_numbers(p));
    outline->guarantee = sgb_fixed_order(SGB_TIER_TENSOR, p->dtype);
    *args = (SgbProjectArgs){.residual = p->residual, p->gated ? p->activation : SGB_NOT_GATED, p->settled};
    SGB_TRY(sgb_check_norm("norm.weight", &p->norm, p->k, p->dtype, &args->norm, outline));
    args->norm.x = p->x;
    args->norm.rows = p->rows;
    SGB_TRY(sgb_reads(outline, matrix("x", p->x, p->rows, p->k)));
    for (int i = 0; i < SGB_MOST_LAYERS; i++) {
        const SgbProjection *l = layers[i];
        SGB_TRY(sgb_check_width(NAMES[i][0], l->n, 0, LONGEST));
        SGB_TRY(sgb_reads(outline, sgb_matrix_region(NAMES[i][1], l->weight, term_bytes, l->n, p->k, p->k)));
        SGB_TRY(sgb_reads(outline, sgb_optional_vector(NAMES[i][2], l->bias, 2, l->n)));
        SGB_TRY(sgb_writes(outline, matrix(NAMES[i][3], l->out, p->gated && i ? 0 : p->rows, l->n)));
        args->layers[i] = (SgbLayerArgs){l->out, l->weight, l->bias, (int32_t)l->n};
    }
    SGB_TRY(sgb_reads(outline, matrix("residual", p->residual, p->residual ? p->rows : 0, p->first.n)));
    return sgb_check_aligned(outline);
}

int32_t sgb_check_project(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbProject *p = descriptor;
    if (p->format || p->first_scales || p->second_scales || p->third_scales)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "a format and scales are for sgb_fp8_project");
    return sgb_check_projections(p, 2, problem, outline);
}

static int32_t multiply(const SgbCpu *cpu, const SgbProjectArgs *args, int index, int64_t expert,
                        const void *context) {
    const SgbRowArgs *x = &args->norm;
    const SgbLayerArgs *layer = &args->layers[index];
    const uint64_t weight = layer->weight + 2 * (uint64_t)(expert * args->routing.pitch * x->length);
    (void)context;
    const SgbGemmProblem gemm = {sgb_row_major(layer->out, x->type, layer->n),
                                 sgb_row_major(x->x, x->type, x->length),
                                 sgb_transposed(sgb_row_major(weight, x->type, x->length)),
                                 sgb_row_major(layer->bias, x->type, 0),
                                 SGB_K_MAJOR,
                                 SGB_K_MAJOR,
                                 1,
                                 x->rows,
                                 layer->n,
                                 x->length,
                                 x->length,
                                 1.0F,
                                 layer->bias ? 1.0F : 0.0F,
                                 SGB_TIER_TENSOR};
    return sgb_cpu_gemm(cpu, &gemm);
}

const SgbCpuLayers sgb_cpu_dense_layers = {multiply};

static void finish_row(const void *problem, int64_t row) {
    const SgbProjectArgs *args = problem;
    const int type = args->norm.type;
    const int64_t n = args->layers[0].n;
    for (int64_t i = row * n; i < (row + 1) * n; i++) {
        float value = sgb_row_value(type, args->layers[0].out, i, 0.0F);
        if (args->activation != SGB_NOT_GATED)
            value = sgb_activated(args->activation, type, value) *
                    sgb_row_value(type, args->layers[1].out, i, 0.0F);
        if (args->residual)
            value = sgb_rounded_to(type, value) + sgb_row_value(type, args->residual, i, 0.0F);
        sgb_store(type, args->layers[0].out + 2 * (uint64_t)i, value);
    }
}

SGB_FUSED_TASK(finish_row)

int32_t sgb_cpu_projections(const SgbCpu *cpu, SgbProjectArgs args, int64_t expert, SgbCpuLayers layers) {
    const bool gated = args.activation != SGB_NOT_GATED;
    const int64_t normalised = args.norm.weight ? args.norm.length : 0, ups = gated ? args.layers[1].n : 0;
    uint16_t *room = malloc(sizeof *room * (size_t)(args.norm.rows * (normalised + ups) + 1));
    int32_t status =
        room ? SGB_OK : sgb_fail(SGB_ERR_NO_MEMORY, "%s", "no memory for the rows between the layers");
    if (room && normalised) {
        args.norm.out = (uintptr_t)room;
        status = sgb_cpu_rows(cpu, &(SgbRowProblem){{args.norm}, 1});
        args.norm.x = args.norm.out;
    }
    if (room && gated)
        args.layers[1].out = (uintptr_t)(room + args.norm.rows * normalised);
    for (int i = 0; i < SGB_MOST_LAYERS && status == SGB_OK; i++)
        status = args.layers[i].n ? layers.run(cpu, &args, i, expert, layers.context) : SGB_OK;
    if (status == SGB_OK && (gated || args.residual))
        sgb_cpu_for(cpu, args.norm.rows, 8L * args.layers[0].n, finish_row_for(cpu), &args);
    free(room);
    return status;
}

int32_t sgb_cpu_project(const SgbCpu *cpu, const void *problem) {
    return sgb_cpu_projections(cpu, *(const SgbProjectArgs *)problem, 0, sgb_cpu_dense_layers);
}
