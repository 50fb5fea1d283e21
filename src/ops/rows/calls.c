// The entry points of the row operations, and their checks.
#include "sgemm_bi/rows.h"

#include "ops/rows/rows.h"

_Static_assert(SGB_SUM == SGB_ROW_SUM && SGB_LAYER == SGB_ROW_LAYER_NORM &&
                   SGB_LOG_SOFTMAX == SGB_ROW_LOG_SOFTMAX,
               "kernels and callers number the operations alike");

static int32_t check_numbers(SgbRows *r, bool backward) {
    SGB_TRY(sgb_check_choice("operation", r->operation, SGB_ROW_SUM, SGB_ROW_LOG_SOFTMAX, "an SGB_ROW_"));
    SGB_TRY(sgb_check_dtype("dtype", r->dtype));
    SGB_TRY(sgb_check_dtype("out_dtype", r->out_dtype));
    SGB_TRY(sgb_check_dtype("parameter_dtype", r->parameter_dtype));
    SGB_TRY(sgb_check_contract(r->contract));
    const bool may_square = !backward && r->operation <= SGB_ROW_MEAN;
    SGB_TRY(sgb_check_choice("squared", r->squared, 0, may_square, "0, or 1 for a forward sum or mean"));
    const bool may_round = !backward && r->operation == SGB_ROW_RMS_NORM;
    SGB_TRY(sgb_check_choice("normalized_dtype", r->normalized_dtype, SGB_F32, may_round ? SGB_F16 : SGB_F32,
                             "SGB_F32, or a 16-bit type for a forward RMS norm"));
    SGB_TRY(sgb_check_reserved(r->reserved | r->reserved_2));
    SGB_TRY(sgb_check_not_negative("rows", r->rows));
    SGB_TRY(sgb_check_not_negative("length", r->length));
    SGB_TRY(sgb_check_not_negative("inner", r->inner));
    r->inner = r->inner ? r->inner : 1;
    if (r->inner > 1 && (backward || r->operation > SGB_ROW_MEAN))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "inner is %" PRId64 ", but only a forward sum or mean takes more than 1", r->inner);
    const char *misplaced = !sgb_row_is_norm(r->operation) && (r->weight || r->rstd || r->dweight)
                                ? "weight, rstd and dweight are for the norms"
                            : r->operation != SGB_ROW_LAYER_NORM && (r->bias || r->mean || r->dbias)
                                ? "bias, mean and dbias are for the layer norm"
                                : NULL;
    return misplaced
               ? sgb_fail(SGB_ERR_INVALID_ARG, "operation is %" PRId32 ", but %s", r->operation, misplaced)
               : SGB_OK;
}

static SgbRegion whole(const char *name, uint64_t base, int type, int64_t rows, int64_t length) {
    return sgb_matrix_region(name, base, sgb_type_size(type), rows, length, length);
}

static SgbRegion parameter(const SgbRows *r, const char *name, uint64_t base) {
    return sgb_optional_vector(name, base, sgb_type_size(r->parameter_dtype), r->length);
}

static SgbRowArgs args_of(const SgbRows *r) {
    return (SgbRowArgs){r->out,
                        r->x,
                        0,
                        r->weight,
                        r->bias,
                        r->mean,
                        r->rstd,
                        r->rows,
                        r->length,
                        r->inner,
                        r->operation,
                        r->dtype,
                        r->out_dtype,
                        r->parameter_dtype,
                        r->epsilon,
                        r->normalized_dtype};
}

static int32_t check_forward(const void *given, void *problem, SgbOutline *outline) {
    SgbRows r = *(const SgbRows *)given;
    SGB_TRY(check_numbers(&r, false));
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    SGB_TRY(sgb_reads(outline, whole("x", r.x, r.dtype, r.rows, sgb_times(r.length, r.inner))));
    SGB_TRY(sgb_reads(outline, parameter(&r, "weight", r.weight)));
    SGB_TRY(sgb_reads(outline, parameter(&r, "bias", r.bias)));
    SGB_TRY(sgb_writes(
        outline, whole("out", r.out, r.out_dtype, r.rows, r.operation <= SGB_ROW_MEAN ? r.inner : r.length)));
    SGB_TRY(sgb_writes(outline, sgb_optional_vector("mean", r.mean, 4, r.rows)));
    *(SgbRowProblem *)problem = (SgbRowProblem){{args_of(&r)}, 1, r.squared};
    return sgb_writes(outline, sgb_optional_vector("rstd", r.rstd, 4, r.rows));
}

SgbRowProblem sgb_row_gradients(SgbRowArgs args, uint64_t dweight, uint64_t dbias) {
    args.bias = 0;
    SgbRowProblem p = {{args}, args.out && args.rows};
    if (dweight)
        p.parts[p.count++] = (SgbRowArgs){dweight,
                                          args.x,
                                          args.grad,
                                          0,
                                          0,
                                          args.mean,
                                          args.rstd,
                                          1,
                                          args.rows,
                                          args.length,
                                          SGB_WEIGHT_GRADIENT,
                                          args.type,
                                          args.parameter_type};
    if (dbias)
        p.parts[p.count++] = (SgbRowArgs){dbias,       args.grad, .rows = 1, args.rows,
                                          args.length, SGB_SUM,   args.type, args.parameter_type};
    return p;
}

static int32_t check_backward(const void *given, void *problem, SgbOutline *outline) {
    SgbRows r = *(const SgbRows *)given;
    SgbRowProblem *p = problem;
    SGB_TRY(check_numbers(&r, true));
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    const bool spreads = r.operation <= SGB_ROW_MEAN, norm = sgb_row_is_norm(r.operation);
    SGB_TRY(sgb_reads(outline, whole("x", r.x, r.dtype, r.rows, spreads ? 0 : r.length)));
    SGB_TRY(sgb_reads(outline, whole("grad", r.grad, r.dtype, r.rows, spreads ? 1 : r.length)));
    SGB_TRY(sgb_reads(outline, parameter(&r, "weight", r.weight)));
    SGB_TRY(sgb_reads(outline, whole("mean", r.mean, SGB_F32, r.operation == SGB_ROW_LAYER_NORM, r.rows)));
    SGB_TRY(sgb_reads(outline, whole("rstd", r.rstd, SGB_F32, norm, r.rows)));
    SGB_TRY(sgb_writes(outline, whole("out", r.out, r.out_dtype, norm && !r.out ? 0 : r.rows, r.length)));
    SGB_TRY(sgb_writes(outline, parameter(&r, "dweight", r.dweight)));
    SGB_TRY(sgb_writes(outline, parameter(&r, "dbias", r.dbias)));

    SgbRowArgs args = args_of(&r);
    args.operation += SGB_SUM_BACK;
    args.x = spreads ? 0 : r.x;
    args.grad = r.grad;
    *p = sgb_row_gradients(args, r.dweight, r.dbias);
    return SGB_OK;
}

SGB_DESCRIPTOR(SgbRows, reserved, offsetof(SgbRows, force), .out = 1, .x = 1, .weight = 1, .bias = 1,
               .mean = 1, .rstd = 1, .grad = 1, .dweight = 1, .dbias = 1);
SGB_OPERATION(rows, SgbRows, SgbRowProblem, SGB_FAMILY_ROWS, check_forward, sgb_cpu_rows, sgb_choose_rows,
              sgb_emit_rows);
SGB_OPERATION(rows_backward, SgbRows, SgbRowProblem, SGB_FAMILY_ROWS, check_backward, sgb_cpu_rows,
              sgb_choose_rows, sgb_emit_rows);

const SgbOp sgb_rows_op = {"rows", SGB_FAMILY_ROWS, &sgb_rows_kernels,
                           (const SgbOperation *const[]){&rows_operation, &rows_backward_operation, NULL}};
