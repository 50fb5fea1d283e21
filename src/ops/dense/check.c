#include "ops/dense/check.h"

#include "ops/dense/layout.h"

_Static_assert(SGB_TYPE_F32 == SGB_F32 && SGB_TYPE_BF16 == SGB_BF16 && SGB_TYPE_F16 == SGB_F16,
               "kernels and callers number the types alike");

static int32_t check_numbers(const SgbProduct *p) {
    const struct {
        const char *name;
        int64_t value;
    } sizes[] = {{"m", p->m},
                 {"n", p->n},
                 {"k", p->k},
                 {"batch", p->batch},
                 {"out_stride", p->out_stride},
                 {"a_stride", p->a_stride},
                 {"b_stride", p->b_stride},
                 {"c_stride", p->c_stride}};
    for (size_t i = 0; i < SGB_COUNT(sizes); i++)
        SGB_TRY(sgb_check_not_negative(sizes[i].name, sizes[i].value));
    SGB_TRY(sgb_check_segment(p->segment));
    if (p->flags & ~(SGB_TRANSPOSE_A | SGB_TRANSPOSE_B | SGB_SCALED | SGB_CONTINUED))
        return sgb_fail(SGB_ERR_INVALID_ARG, "flags is 0x%" PRIx32 ", which has an unknown bit", p->flags);
    if (p->c_shape < SGB_ADDEND_MATRIX || p->c_shape > SGB_ADDEND_COLUMN)
        return sgb_fail(SGB_ERR_INVALID_ARG, "c_shape is %" PRId32 ", not an SGB_ADDEND_ (0 to 2)",
                        p->c_shape);
    if (p->flags & SGB_CONTINUED &&
        (p->flags != (SGB_CONTINUED | SGB_TRANSPOSE_A) || !p->c || p->c_dtype != SGB_F32 ||
         p->c_shape != SGB_ADDEND_MATRIX || p->k == 0 || (p->segment && p->segment < p->k)))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "flags is 0x%" PRIx32
                        ", but SGB_CONTINUED needs SGB_TRANSPOSE_A alone, an f32 matrix C "
                        "and one segment",
                        p->flags);
    return SGB_OK;
}

static int32_t check_types(const SgbProduct *p) {
    SGB_TRY(sgb_check_dtype("dtype", p->dtype));
    SGB_TRY(sgb_check_dtype("out_dtype", p->out_dtype));
    SGB_TRY(sgb_check_dtype("c_dtype", p->c_dtype));
    SGB_TRY(sgb_check_tier(p->tier, p->dtype));
    if (p->c && p->c != p->out && p->c_dtype != SGB_F32 && p->c_dtype != p->dtype)
        return sgb_fail(SGB_ERR_DTYPE, "c_dtype is %" PRId32 ", neither SGB_F32 (0) nor dtype (%" PRId32 ")",
                        p->c_dtype, p->dtype);
    if (p->segment && p->segment < p->k && p->out_dtype != SGB_F32)
        return sgb_fail(SGB_ERR_DTYPE,
                        "k = %" PRId64 " is %" PRId64 " segments of %" PRId64
                        ", which need an f32 output, but out_dtype is %" PRId32,
                        p->k, sgb_ceil_div(p->k, p->segment), p->segment, p->out_dtype);
    return SGB_OK;
}

// A matrix of a GEMM, as the caller gave it.
typedef struct {
    const char *name, *ld_name;
    uint64_t base;
    int32_t type;
    int64_t rows, columns; // as it takes part in the GEMM
    bool transposed;
    int64_t ld, stride;
    bool touched;
} Matrix;

static int32_t place(const Matrix *matrix, int64_t batch, SgbRegion *region, SgbView *view) {
    const int size = sgb_type_size(matrix->type);
    const int64_t rows = matrix->transposed ? matrix->columns : matrix->rows;
    const int64_t length = matrix->transposed ? matrix->rows : matrix->columns;
    if (matrix->ld && matrix->ld < length)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s is %" PRId64 ", below the %" PRId64 " elements of a row",
                        matrix->ld_name, matrix->ld, length);
    // Strides that are never taken are replaced, so that they affect neither alignment nor comparisons.
    *region = (SgbRegion){matrix->name,
                          matrix->base,
                          size,
                          batch,
                          matrix->touched ? rows : 0,
                          length,
                          batch > 1 ? matrix->stride : 0,
                          matrix->ld && rows > 1 ? matrix->ld : length};
    *view = (SgbView){.type = matrix->type};
    if (matrix->touched) {
        const int64_t pitch = sgb_times(region->pitch, size);
        *view = (SgbView){matrix->base, matrix->transposed ? size : pitch, matrix->transposed ? pitch : size,
                          sgb_times(region->stride, size), matrix->type};
    }
    return SGB_OK;
}

static int32_t place_addend(const SgbDenseRequest *request, bool touched, SgbRegion *region,
                            SgbGemmProblem *problem) {
    const SgbProduct *p = &request->product;
    const bool is_row = p->c_shape == SGB_ADDEND_ROW, is_column = p->c_shape == SGB_ADDEND_COLUMN;
    const Matrix c = {request->c,
                      "ldc",
                      p->c,
                      p->c_dtype,
                      is_row ? 1 : p->m,
                      is_column ? 1 : p->n,
                      false,
                      is_row || is_column || !p->c ? 0 : p->ldc,
                      p->c_stride,
                      touched};
    SGB_TRY(place(&c, problem->batch, region, &problem->c));
    if (is_row)
        problem->c.row = 0;
    if (is_column)
        problem->c.column = 0;
    return SGB_OK;
}

int32_t sgb_dense_check(const SgbDenseRequest *request, SgbGemmProblem *problem, SgbOutline *outline) {
    const SgbProduct *p = &request->product;
    SGB_TRY(check_numbers(p));
    SGB_TRY(check_types(p));
    const bool scaled = p->flags & SGB_SCALED, transposes_a = p->flags & SGB_TRANSPOSE_A,
               transposes_b = p->flags & SGB_TRANSPOSE_B;
    // Zeros are told by their bits: a caller's denormals-are-zero mode would make a tiny scale compare equal
    // to 0.
    const bool multiplies = !scaled || sgb_to_bits(p->alpha) << 1,
               adds = p->c && (!scaled || sgb_to_bits(p->beta) << 1);
    const int64_t k = multiplies ? p->k : 0;
    *problem = (SgbGemmProblem){.a_layout = request->ones  ? SGB_ONES
                                            : transposes_a ? SGB_MN_MAJOR
                                                           : SGB_K_MAJOR,
                                .b_layout = transposes_b ? SGB_K_MAJOR : SGB_MN_MAJOR,
                                .batch = p->batch ? p->batch : 1,
                                .m = p->m,
                                .n = p->n,
                                .k = k,
                                .segment = p->segment ? sgb_min(p->segment, k) : k,
                                .alpha = scaled ? p->alpha : 1.0F,
                                .beta = scaled ? p->beta : 1.0F,
                                .tier = p->tier,
                                .continues = p->flags & SGB_CONTINUED};
    const bool writes = p->m > 0 && p->n > 0, reads = writes && k > 0;
    SgbRegion out, inputs[3];
    SGB_TRY(place(&(Matrix){request->out, "ldout", p->out, p->out_dtype, p->m, p->n, false, p->ldout,
                            p->out_stride, writes},
                  problem->batch, &out, &problem->out));
    SGB_TRY(place(&(Matrix){request->a, "lda", p->a, p->dtype, p->m, p->k, transposes_a, p->lda, p->a_stride,
                            reads && !request->ones},
                  problem->batch, &inputs[0], &problem->a));
    SGB_TRY(place(&(Matrix){request->b, request->ldb, p->b, p->dtype, p->k, p->n, transposes_b, p->ldb,
                            p->b_stride, reads},
                  problem->batch, &inputs[1], &problem->b));
    SGB_TRY(place_addend(request, writes && adds, &inputs[2], problem));
    SGB_TRY(sgb_writes(outline, out));
    for (int i = 0; i < (sgb_same_view(&problem->c, &problem->out) ? 2 : 3); i++)
        SGB_TRY(sgb_reads(outline, inputs[i]));
    outline->has_work = !sgb_writes_nothing(problem);
    outline->guarantee = sgb_fixed_order(p->tier, p->dtype);
    if (outline->has_work && !problem->continues)
        sgb_dense_normalise(problem);
    return SGB_OK;
}
