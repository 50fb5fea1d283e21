// The entry points of the quantised op, and their checks.
#include "sgemm_bi/quantized.h"

#include "ops/quantized/quantized.h"

// Checks all but the addresses and byte counts.
static int32_t read_format(const SgbQuantized *w, SgbCodes *matrix) {
    const int32_t group = w->group_size ? w->group_size : 128;
    const bool grouped = w->format == SGB_FORMAT_FP4;
    if (w->version < 0 || w->version > SGB_QUANTIZED_VERSION)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "the weights have format version %" PRId32 ", but this release reads up to %d",
                        w->version, SGB_QUANTIZED_VERSION);
    SGB_TRY(sgb_check_choice("format", w->format, SGB_FORMAT_FP8, SGB_FORMAT_FP8_BLOCK, "an SGB_FORMAT_"));
    SGB_TRY(sgb_check_reserved(w->reserved));
    SGB_TRY(sgb_check_not_negative("rows", w->rows));
    SGB_TRY(sgb_check_not_negative("columns", w->columns));
    if (group != 64 && group != 128)
        return sgb_fail(SGB_ERR_INVALID_ARG, "group_size is %" PRId32 ", not 64 or 128", group);
    if (grouped && w->columns % group)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "columns is %" PRId64 ", not a multiple of the group size, %" PRId32, w->columns,
                        group);
    if (sgb_times(sgb_max(w->rows, 1), sgb_max(w->columns, 1)) >> 57)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "weights of %" PRId64 " x %" PRId64 " overflow the address space", w->rows,
                        w->columns);
    const int code = grouped ? SGB_CODE_E2M1 : w->format == SGB_FORMAT_SIGN ? SGB_CODE_SIGN : SGB_CODE_E4M3;
    *matrix = (SgbCodes){w->codes,
                         w->scales,
                         w->rows,
                         w->columns,
                         sgb_code_bytes(code, w->columns),
                         grouped ? w->columns / group : 1,
                         code,
                         grouped ? __builtin_ctz((unsigned)group) : SGB_WHOLE_ROW};
    if (w->format == SGB_FORMAT_FP8_BLOCK) {
        matrix->groups = sgb_ceil_div(w->columns, SGB_FP8_BLOCK);
        matrix->group_shift = matrix->band_shift = SGB_BLOCK_SHIFT;
    }
    return SGB_OK;
}

int32_t sgb_quantized_sizes(SgbQuantized *weights) {
    SgbCodes matrix;
    SGB_REQUIRE(weights);
    SGB_TRY(read_format(weights, &matrix));
    weights->codes_bytes = (uint64_t)(matrix.rows * matrix.pitch);
    weights->scales_bytes = (uint64_t)(sgb_bands_of(&matrix) * matrix.groups) * sizeof(float);
    weights->version = SGB_QUANTIZED_VERSION;
    return SGB_OK;
}

static int32_t check_bytes(const char *name, uint64_t bytes, int64_t needed, const SgbCodes *matrix) {
    if (bytes != (uint64_t)needed)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "%s is %" PRIu64 ", but this %" PRId64 " x %" PRId64 " matrix has %" PRId64, name,
                        bytes, matrix->rows, matrix->columns, needed);
    return SGB_OK;
}

typedef int32_t Use(SgbOutline *outline, SgbRegion region);

static int32_t check_weights(const SgbQuantized *w, Use *use, SgbCodes *matrix, SgbOutline *outline) {
    SGB_TRY(read_format(w, matrix));
    const int word = matrix->code == SGB_CODE_SIGN ? 4 : 1;
    const int64_t codes = matrix->rows * matrix->pitch;
    const int64_t scales =
        matrix->code == SGB_CODE_SIGN && !w->scales ? 0 : sgb_bands_of(matrix) * matrix->groups;
    SGB_TRY(use(outline, sgb_matrix_region("codes", w->codes, word, 1, codes / word, 0)));
    SGB_TRY(use(outline, sgb_matrix_region("scales", w->scales, 4, 1, scales, 0)));
    SGB_TRY(check_bytes("codes_bytes", w->codes_bytes, codes, matrix));
    return check_bytes("scales_bytes", w->scales_bytes, 4 * scales, matrix);
}

static int32_t check_coding(SgbQuantization *q, bool encodes, SgbCoding *coding, SgbOutline *outline) {
    SGB_TRY(sgb_check_dtype("dtype", q->dtype));
    SGB_TRY(sgb_check_reserved(q->reserved));
    if (encodes && q->weights.format == SGB_FORMAT_SIGN)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "format is SGB_FORMAT_SIGN (4), whose codes come from sgb_pack_signs");
    SGB_TRY(check_weights(&q->weights, encodes ? sgb_writes : sgb_reads, &coding->matrix, outline));
    SGB_TRY(sgb_check_pitch("ldvalues", &q->ldvalues, q->weights.columns));
    coding->values = sgb_row_major(q->values, q->dtype, q->ldvalues);
    coding->one_scale = q->weights.format == SGB_FORMAT_FP8_TENSOR;
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, q->dtype);
    // Other rows have a say in such scales.
    outline->guarantee.batch_invariant = !(encodes && (coding->one_scale || coding->matrix.band_shift));
    return (encodes ? sgb_reads : sgb_writes)(
        outline, sgb_matrix_region("values", q->values, sgb_type_size(q->dtype), q->weights.rows,
                                   q->weights.columns, q->ldvalues));
}

static int32_t check_quantize(const void *given, void *coding, SgbOutline *outline) {
    SgbQuantization q = *(const SgbQuantization *)given;
    return check_coding(&q, true, coding, outline);
}

static int32_t check_dequantize(const void *given, void *coding, SgbOutline *outline) {
    SgbQuantization q = *(const SgbQuantization *)given;
    return check_coding(&q, false, coding, outline);
}

static int32_t check_from_host(const void *given, void *problem, SgbOutline *outline) {
    SgbHostQuantization h = *(const SgbHostQuantization *)given;
    SgbCoding *coding = problem;
    SgbQuantization q = {sizeof q, h.weights, (uintptr_t)h.values, 0, h.dtype, h.reserved};
    if (h.rows != h.weights.rows || h.columns != h.weights.columns)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "the host matrix is %" PRId64 " x %" PRId64 ", but the weights are %" PRId64
                        " x %" PRId64,
                        h.rows, h.columns, h.weights.rows, h.weights.columns);
    SGB_TRY(sgb_check_dtype("dtype", h.dtype));
    SGB_TRY(read_format(&h.weights, &coding->matrix));
    SGB_TRY(check_bytes("values_bytes", h.values_bytes, h.rows * h.columns * sgb_type_size(h.dtype),
                        &coding->matrix));
    return check_coding(&q, true, coding, outline);
}

static int32_t check_activations(const SgbQuantizedProduct *q) {
    if (q->dtype == SGB_E4M3 && q->weights.format == SGB_FORMAT_SIGN && q->operation == SGB_FORWARD)
        return SGB_OK;
    if (q->dtype == SGB_F32 || q->dtype == SGB_E4M3)
        return sgb_fail(SGB_ERR_DTYPE,
                        "dtype is %" PRId32 ", but this GEMM takes SGB_BF16 (1) or SGB_F16 (2)", q->dtype);
    return sgb_check_dtype("dtype", q->dtype);
}

static int32_t check_product(const void *given, void *problem, SgbOutline *outline) {
    SgbQuantizedProduct q = *(const SgbQuantizedProduct *)given;
    SgbQuantizedProblem *p = problem;
    if (q.operation != SGB_FORWARD && q.operation != SGB_BACKWARD_DX)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "operation is %" PRId32 ", not SGB_FORWARD (0) or SGB_BACKWARD_DX (2)", q.operation);
    SGB_TRY(check_weights(&q.weights, sgb_reads, &p->weights, outline));
    SGB_TRY(check_activations(&q));
    SGB_TRY(sgb_check_dtype("out_dtype", q.out_dtype));
    SGB_TRY(sgb_check_reserved(q.reserved));
    SGB_TRY(sgb_check_not_negative("m", q.m));

    const bool forward = q.operation == SGB_FORWARD, coded = q.dtype == SGB_E4M3;
    const int64_t n = forward ? q.weights.rows : q.weights.columns,
                  k = forward ? q.weights.columns : q.weights.rows;
    const int type = coded ? SGB_BF16 : q.dtype;
    SGB_TRY(sgb_check_pitch("lda", &q.lda, k));
    SGB_TRY(sgb_check_pitch("ldout", &q.ldout, n));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("a", q.a, coded ? 1 : 2, q.m, k, q.lda)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("bias", q.bias, 4, n)));
    SGB_TRY(
        sgb_writes(outline, sgb_matrix_region("out", q.out, sgb_type_size(q.out_dtype), q.m, n, q.ldout)));
    p->activations = coded ? (SgbCodes){q.a, 0, q.m, k, q.m > 1 ? q.lda : k, 1, SGB_CODE_E4M3, SGB_WHOLE_ROW}
                           : (SgbCodes){0};
    p->dense = (SgbGemmProblem){.out = sgb_row_major(q.out, q.out_dtype, q.m > 1 ? q.ldout : n),
                                .a = sgb_row_major(coded ? 0 : q.a, type, q.m > 1 ? q.lda : k),
                                .b.type = type,
                                .c = sgb_row_major(q.bias, SGB_F32, 0),
                                .a_layout = SGB_K_MAJOR,
                                .b_layout = forward ? SGB_K_MAJOR : SGB_MN_MAJOR,
                                .batch = 1,
                                .m = q.m,
                                .n = n,
                                .k = k,
                                .segment = k,
                                .alpha = 1,
                                .beta = 1,
                                .tier = SGB_TIER_TENSOR};
    outline->guarantee = sgb_fixed_order(SGB_TIER_TENSOR, type);
    return SGB_OK;
}

SGB_DESCRIPTOR(SgbQuantization, reserved, 0, .weights.codes = 1, .weights.scales = 1, .values = 1);
SGB_DESCRIPTOR(SgbHostQuantization, reserved, 0, .weights.codes = 1, .weights.scales = 1, .values = "");
SGB_DESCRIPTOR(SgbQuantizedProduct, force, offsetof(SgbQuantizedProduct, force), .weights.codes = 1,
               .weights.scales = 1, .out = 1, .a = 1, .bias = 1);

SGB_OPERATION(quantize, SgbQuantization, SgbCoding, SGB_FAMILY_QUANTIZED, check_quantize, sgb_cpu_quantize,
              NULL, sgb_emit_quantize);
SGB_OPERATION(dequantize, SgbQuantization, SgbCoding, SGB_FAMILY_QUANTIZED, check_dequantize,
              sgb_cpu_dequantize, NULL, sgb_emit_dequantize);
SGB_OPERATION(quantize_from_host, SgbHostQuantization, SgbCoding, SGB_FAMILY_QUANTIZED, check_from_host,
              sgb_cpu_quantize, sgb_choose_staging, sgb_emit_quantize_from_host, .waits = true);
SGB_OPERATION(quantized_product, SgbQuantizedProduct, SgbQuantizedProblem, SGB_FAMILY_QUANTIZED,
              check_product, sgb_cpu_quantized_gemm, sgb_choose_quantized_gemm, sgb_emit_quantized_gemm);

const SgbOp sgb_quantized_op = {"quantized", SGB_FAMILY_QUANTIZED, &sgb_quantized_kernels,
                                (const SgbOperation *const[]){&quantize_operation, &dequantize_operation,
                                                              &quantize_from_host_operation,
                                                              &quantized_product_operation, NULL},
                                SGB_FAMILY_DENSE};
