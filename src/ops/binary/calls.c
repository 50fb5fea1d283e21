// The entry points of the 1-bit op, and their checks.
#include "sgemm_bi/binary.h"

#include "ops/binary/binary.h"
#include "ops/quantized/quantized.h"

// `ld` is the name of the leading dimension, `words`.
static int32_t check_bits(const char *ld, int64_t words, SgbRegion *region, SgbCodes *matrix) {
    const int64_t bits = region->columns, needed = sgb_ceil_div(bits, 32);
    if (words && words < needed)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "%s is %" PRId64 " words, but rows of %" PRId64 " bits need %" PRId64, ld, words,
                        bits, needed);
    region->columns = needed;
    region->pitch = words && region->rows > 1 ? words : needed;
    *matrix = (SgbCodes){region->base, 0, region->rows, bits, sgb_times(region->pitch, 4), 1, SGB_CODE_SIGN,
                         SGB_WHOLE_ROW};
    return SGB_OK;
}

static int32_t check_signs(const void *given, bool packs, SgbCoding *coding, SgbOutline *outline) {
    SgbSigns s = *(const SgbSigns *)given;
    SGB_TRY(sgb_check_dtype("dtype", s.dtype));
    SGB_TRY(sgb_check_reserved(s.reserved));
    SGB_TRY(sgb_check_not_negative("rows", s.rows));
    SGB_TRY(sgb_check_not_negative("columns", s.columns));
    SGB_TRY(sgb_check_pitch("ldvalues", &s.ldvalues, s.columns));
    SgbRegion bits = sgb_matrix_region("bits", s.bits, 4, s.rows, s.columns, 0);
    const SgbRegion values =
        sgb_matrix_region("values", s.values, sgb_type_size(s.dtype), s.rows, s.columns, s.ldvalues);
    SGB_TRY(check_bits("ldbits", s.ldbits, &bits, &coding->matrix));
    coding->values = sgb_row_major(s.values, s.dtype, s.ldvalues);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, s.dtype);
    SGB_TRY(sgb_reads(outline, packs ? values : bits));
    return sgb_writes(outline, packs ? bits : values);
}

static int32_t check_pack(const void *given, void *coding, SgbOutline *outline) {
    return check_signs(given, true, coding, outline);
}

static int32_t check_unpack(const void *given, void *coding, SgbOutline *outline) {
    return check_signs(given, false, coding, outline);
}

static int32_t check_numbers(const SgbBinaryProduct *b) {
    SGB_TRY(sgb_check_not_negative("m", b->m));
    SGB_TRY(sgb_check_not_negative("n", b->n));
    SGB_TRY(sgb_check_not_negative("k", b->k));
    SGB_TRY(sgb_check_choice("mode", b->mode, SGB_BINARY_SIGN, SGB_BINARY_AND, "an SGB_BINARY_"));
    if (b->k > INT32_MAX)
        return sgb_fail(SGB_ERR_INVALID_ARG, "k is %" PRId64 ", but an int32 sum holds at most %d", b->k,
                        INT32_MAX);
    if (b->out_dtype != SGB_I32)
        return sgb_check_dtype("out_dtype", b->out_dtype);
    if (b->row_scales || b->column_scales || b->bias)
        return sgb_fail(SGB_ERR_DTYPE,
                        "out_dtype is SGB_I32 (5), but scales and a bias need a floating-point output");
    return SGB_OK;
}

static int32_t check_product(const void *given, void *problem, SgbOutline *outline) {
    SgbBinaryProduct b = *(const SgbBinaryProduct *)given;
    SgbBinaryProblem *p = problem;
    SGB_TRY(check_numbers(&b));
    SGB_TRY(sgb_check_pitch("ldout", &b.ldout, b.n));
    const int stored = b.out_dtype == SGB_I32 ? SGB_F32 : b.out_dtype;
    SgbRegion x = sgb_matrix_region("x", b.x, 4, b.m, b.k, 0),
              w = sgb_matrix_region("w", b.w, 4, b.n, b.k, 0);
    SGB_TRY(check_bits("ldx", b.ldx, &x, &p->x));
    SGB_TRY(check_bits("ldw", b.ldw, &w, &p->w));
    SGB_TRY(sgb_reads(outline, x));
    SGB_TRY(sgb_reads(outline, w));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("row_scales", b.row_scales, 4, b.m)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("column_scales", b.column_scales, 4, b.n)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("bias", b.bias, 4, b.n)));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("out", b.out, sgb_type_size(stored), b.m, b.n, b.ldout)));
    p->form =
        (SgbBinaryForm){b.row_scales, b.column_scales, b.mode == SGB_BINARY_SIGN, b.out_dtype == SGB_I32};
    p->outputs = (SgbGemmProblem){.out = sgb_row_major(b.out, stored, b.m > 1 ? b.ldout : b.n),
                                  .b.type = SGB_TYPE_BF16,
                                  .c = sgb_row_major(b.bias, SGB_F32, 0),
                                  .a_layout = SGB_K_MAJOR,
                                  .b_layout = SGB_K_MAJOR,
                                  .batch = 1,
                                  .m = b.m,
                                  .n = b.n,
                                  .k = b.k,
                                  .segment = b.k,
                                  .alpha = 1,
                                  .beta = 1};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_I32);
    return SGB_OK;
}

SGB_DESCRIPTOR(SgbSigns, reserved, 0, .bits = 1, .values = 1);
SGB_DESCRIPTOR(SgbBinaryProduct, force, offsetof(SgbBinaryProduct, force), .out = 1, .x = 1, .w = 1,
               .row_scales = 1, .column_scales = 1, .bias = 1);

SGB_OPERATION(pack_signs, SgbSigns, SgbCoding, SGB_FAMILY_BINARY, check_pack, sgb_cpu_pack_signs, NULL,
              sgb_emit_pack_signs);
SGB_OPERATION(unpack_signs, SgbSigns, SgbCoding, SGB_FAMILY_BINARY, check_unpack, sgb_cpu_dequantize, NULL,
              sgb_emit_unpack_signs);
SGB_OPERATION(binary_product, SgbBinaryProduct, SgbBinaryProblem, SGB_FAMILY_BINARY, check_product,
              sgb_cpu_binary_gemm, sgb_choose_binary_gemm, sgb_emit_binary_gemm);

const SgbOp sgb_binary_op = {"binary", SGB_FAMILY_BINARY, &sgb_binary_kernels,
                             (const SgbOperation *const[]){&pack_signs_operation, &unpack_signs_operation,
                                                           &binary_product_operation, NULL}};
