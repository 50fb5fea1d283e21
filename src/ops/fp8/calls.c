// The entry points of the fp8 op, and their checks.
#include "ops/fp8/fp8.h"

// Kernels count rows, columns and matrices in 32 bits.
enum { LARGEST = 1 << 30 };

static int32_t check_format(int32_t format) {
    return format == SGB_FORMAT_FP8 || format == SGB_FORMAT_FP8_TENSOR || format == SGB_FORMAT_FP8_BLOCK
               ? SGB_OK
               : sgb_fail(SGB_ERR_INVALID_ARG,
                          "format is %" PRId32 ", not SGB_FORMAT_FP8 (1), _FP8_TENSOR (2) or _FP8_BLOCK (5)",
                          format);
}

static int32_t check_16_bits(int32_t dtype) {
    SGB_TRY(sgb_check_dtype("dtype", dtype));
    return sgb_check_tier(SGB_TIER_TENSOR, dtype);
}

typedef int32_t Use(SgbOutline *outline, SgbRegion region);

static int32_t check_codes(const SgbActivations *a, const char *const names[2], Use *use,
                           SgbOutline *outline) {
    const int64_t pitch = sgb_code_pitch(a->k);
    if (a->codes % 16)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s is not aligned to 16 bytes", names[0]);
    SGB_TRY(use(outline, sgb_matrix_region(names[0], a->codes, 1, a->rows, pitch, pitch)));
    return use(outline, sgb_matrix_region(names[1], a->scales, 4, sgb_blocks_in(a->k), a->rows, a->rows));
}

static int32_t check_scales(const char *name, const SgbFp8Layer *layer, int64_t matrices,
                            SgbOutline *outline) {
    const int64_t count = layer->n ? sgb_scales_of_matrix(layer) : 0;
    return sgb_reads(outline, sgb_matrix_region(name, layer->scales, 4, matrices, count, count));
}

static int32_t check_source(const SgbFp8Encoding *e) {
    SGB_TRY(sgb_check_choice("gated", e->gated, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_choice("activation", e->activation, 0, SGB_ACTIVATIONS - 1, "an SGB_ACTIVATION_"));
    const bool norm = e->norm.weight;
    const char *misfit = norm && e->gated                        ? "a norm and a gate cannot go together"
                         : e->up && !e->gated                    ? "up needs a gate"
                         : e->rstd && !norm                      ? "rstd needs a norm"
                         : e->values && !norm && !e->gated       ? "values needs a norm or a gate"
                         : norm && e->rows > 1 && e->ldx != e->k ? "a norm needs an ldx of k"
                                                                 : NULL;
    if (misfit)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", misfit);
    return norm ? sgb_check_width("k", e->k, 8, SGB_MAX_NORMALIZED) : SGB_OK;
}

static int32_t check_encode(const void *descriptor, void *problem, SgbOutline *outline) {
    SgbFp8Encoding e = *(const SgbFp8Encoding *)descriptor;
    SgbEncodingArgs *args = problem;
    SGB_TRY(check_16_bits(e.dtype));
    SGB_TRY(sgb_check_reserved(e.reserved));
    SGB_TRY(sgb_check_range("rows", e.rows, 0, LARGEST));
    SGB_TRY(sgb_check_range("k", e.k, 0, LARGEST));
    SGB_TRY(sgb_check_pitch("ldx", &e.ldx, e.k));
    SGB_TRY(check_source(&e));
    *args = (SgbEncodingArgs){{e.codes, e.scales, (int32_t)e.rows, (int32_t)e.k},
                              .up = e.up,
                              e.rows > 1 ? e.ldx : e.k,
                              e.gated ? e.activation : SGB_NOT_GATED};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, e.dtype);
    SGB_TRY(sgb_check_norm("norm.weight", &e.norm, e.k, e.dtype, &args->from, outline));
    args->from.x = e.x, args->from.out = e.values, args->from.rstd = e.rstd, args->from.rows = e.rows;
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("x", e.x, 2, e.rows, e.k, e.ldx)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("up", e.up, 2, e.up ? e.rows : 0, e.k, e.ldx)));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("values", e.values, 2, e.values ? e.rows : 0, e.k, e.k)));
    if (e.norm.weight)
        SGB_TRY(sgb_check_aligned(outline));
    SGB_TRY(sgb_writes(outline, sgb_optional_vector("rstd", e.rstd, 4, e.rows)));
    return check_codes(&args->to, (const char *const[]){"codes", "scales"}, sgb_writes, outline);
}

static int32_t check_numbers(SgbFp8Product *p) {
    const bool coded = p->dtype == SGB_E4M3;
    if (!coded)
        SGB_TRY(check_16_bits(p->dtype));
    SGB_TRY(sgb_check_dtype("out_dtype", p->out_dtype));
    SGB_TRY(sgb_check_dtype("bias_dtype", p->bias_dtype));
    SGB_TRY(check_format(p->format));
    SGB_TRY(sgb_check_range("m", p->m, 0, LARGEST));
    SGB_TRY(sgb_check_range("k", p->k, 0, LARGEST));
    SGB_TRY(sgb_check_range("n", p->n, 0, LARGEST));
    SGB_TRY(sgb_check_range("parts", p->parts, 0, LARGEST / sgb_max(p->n, 1)));
    p->parts = sgb_max(p->parts, 1);
    SGB_TRY(sgb_check_range("groups", p->groups, 0, LARGEST / p->parts));
    if (p->offsets && !p->groups)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "groups is 0, but there are offsets");
    if (coded ? p->lda != 0 : p->a_scales != 0)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s",
                        coded ? "lda must be 0 with SGB_E4M3" : "a_scales needs a dtype of SGB_E4M3");
    SGB_TRY(sgb_check_pitch("lda", &p->lda, p->k));
    return sgb_check_pitch("ldout", &p->ldout, p->parts * p->n);
}

static int32_t check_product(const void *descriptor, void *problem, SgbOutline *outline) {
    SgbFp8Product p = *(const SgbFp8Product *)descriptor;
    SgbFp8Problem *own = problem;
    SGB_TRY(check_numbers(&p));
    const int64_t matrices = sgb_max(p.groups, 1) * p.parts, columns = p.parts * p.n;
    own->input =
        sgb_plain_encoding(p.dtype == SGB_E4M3 || !p.k ? 0 : p.a, p.dtype, p.m, p.k, p.m > 1 ? p.lda : p.k);
    own->gemm = (SgbFp8GemmArgs){
        sgb_row_major(p.out, p.out_dtype, p.m > 1 ? p.ldout : columns),
        .weights = p.weights,
        {p.weight_scales, p.bias, p.format, p.bias_dtype, (int32_t)p.n, sgb_blocks_in((int32_t)p.k)},
        {p.offsets, (int32_t)p.groups},
        (int32_t)p.parts};
    outline->guarantee = sgb_fixed_order(SGB_TIER_TENSOR, SGB_E4M3);
    if (p.dtype == SGB_E4M3) {
        own->input.to.codes = p.a, own->input.to.scales = p.a_scales;
        SGB_TRY(check_codes(&own->input.to, (const char *const[]){"a", "a_scales"}, sgb_reads, outline));
    } else {
        SGB_TRY(sgb_reads(outline, sgb_matrix_region("a", p.a, 2, p.m, p.k, p.lda)));
    }
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("offsets", p.offsets, 4, 1, p.groups, 0)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("weights", p.weights, 1, matrices * p.n, p.k, p.k)));
    SGB_TRY(check_scales("weight_scales", &own->gemm.layer, matrices, outline));
    SGB_TRY(
        sgb_reads(outline, sgb_optional_vector("bias", p.bias, sgb_type_size(p.bias_dtype), matrices * p.n)));
    return sgb_writes(outline,
                      sgb_matrix_region("out", p.out, sgb_type_size(p.out_dtype), p.m, columns, p.ldout));
}

static int32_t check_terms(const char *name, int64_t count) {
    return count % 16 ? sgb_fail(SGB_ERR_INVALID_ARG, "%s is %" PRId64 ", not a multiple of 16", name, count)
                      : SGB_OK;
}

static SgbFp8Layer layer_of(const SgbProjectArgs *args, int index, uint64_t scales, int32_t format) {
    return (SgbFp8Layer){
        scales, 0, format, args->norm.type, args->layers[index].n, sgb_blocks_in((int32_t)args->norm.length)};
}

static int32_t check_project(const void *descriptor, void *problem, SgbOutline *outline) {
    static const char *const NAMES[] = {"first_scales", "second_scales", "third_scales"};
    const SgbProject *p = descriptor;
    const uint64_t given[] = {p->first_scales, p->second_scales, p->third_scales};
    SgbProjectArgs args;
    SgbProjectScales scales = {0};
    SGB_TRY(check_format(p->format));
    SGB_TRY(sgb_check_projections(p, 1, &args, outline));
    SGB_TRY(check_terms("k", p->k));
    outline->guarantee = sgb_fixed_order(SGB_TIER_TENSOR, SGB_E4M3);
    for (int i = 0; i < SGB_MOST_LAYERS; i++) {
        scales.layers[i] = layer_of(&args, i, given[i], p->format);
        SGB_TRY(check_scales(NAMES[i], &scales.layers[i], 1, outline));
    }
    *(SgbFp8Projections *)problem = sgb_fp8_projections(args, scales);
    return SGB_OK;
}

static int32_t check_experts(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbExperts *e = descriptor;
    SgbFp8Experts *own = problem;
    SGB_TRY(check_format(e->format));
    SGB_TRY(sgb_check_mixture(e, 1, &own->experts, outline));
    SGB_TRY(check_terms("k", e->k));
    SGB_TRY(check_terms("n", e->n));
    outline->guarantee = sgb_fixed_order(SGB_TIER_TENSOR, SGB_E4M3);
    const SgbFp8Layer gate = layer_of(&own->experts.gate, 0, e->gate_up_scales, e->format);
    own->gate = (SgbProjectScales){.layers = {gate, gate}, .matrices = 2};
    own->gate.layers[1].scales += 4 * (uint64_t)sgb_scales_of_matrix(&gate);
    own->down = (SgbProjectScales){.layers = {layer_of(&own->experts.down, 0, e->down_scales, e->format)},
                                   .matrices = 1};
    SGB_TRY(check_scales("gate_up_scales", &gate, 2 * e->experts, outline));
    return check_scales("down_scales", &own->down.layers[0], e->experts, outline);
}

SGB_DESCRIPTOR(SgbFp8Encoding, reserved, 0, .codes = 1, .scales = 1, .x = 1, .up = 1, .values = 1, .rstd = 1,
               .norm.weight = 1);
SGB_OPERATION(fp8_encode, SgbFp8Encoding, SgbEncodingArgs, SGB_FAMILY_FP8, check_encode, sgb_cpu_fp8_encode,
              sgb_choose_fp8_encode, sgb_emit_fp8_encode);

SGB_DESCRIPTOR(SgbFp8Product, force, offsetof(SgbFp8Product, force), .out = 1, .a = 1, .a_scales = 1,
               .weights = 1, .weight_scales = 1, .bias = 1, .offsets = 1);
SGB_OPERATION(fp8_product, SgbFp8Product, SgbFp8Problem, SGB_FAMILY_FP8, check_product, sgb_cpu_fp8_product,
              sgb_choose_fp8_product, sgb_emit_fp8_product);

SGB_PROJECT_DESCRIPTOR;
SGB_OPERATION(fp8_project, SgbProject, SgbFp8Projections, SGB_FAMILY_FP8, check_project, sgb_cpu_fp8_project,
              sgb_choose_fp8_project, sgb_emit_fp8_project);

SGB_EXPERTS_DESCRIPTOR;
SGB_OPERATION(fp8_experts, SgbExperts, SgbFp8Experts, SGB_FAMILY_FP8, check_experts, sgb_cpu_fp8_experts,
              sgb_choose_fp8_experts, sgb_emit_fp8_experts);

const SgbOp sgb_fp8_op = {"fp8", SGB_FAMILY_FP8, &sgb_fp8_kernels,
                          (const SgbOperation *const[]){&fp8_encode_operation, &fp8_product_operation,
                                                        &fp8_project_operation, &fp8_experts_operation,
                                                        NULL}};
