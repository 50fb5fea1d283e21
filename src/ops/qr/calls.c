// The entry points of the QR op, and their checks.
#include "sgemm_bi/qr.h"

#include "ops/qr/qr.h"

static int32_t check_sizes(int64_t m, int64_t n, int64_t batch, int32_t dtype, SgbQrProblem *p,
                           SgbOutline *outline) {
    SGB_TRY(sgb_check_not_negative("m", m));
    SGB_TRY(sgb_check_not_negative("n", n));
    SGB_TRY(sgb_check_not_negative("batch", batch));
    if (dtype != SGB_F32 && dtype != SGB_F64)
        return sgb_fail(dtype > SGB_F32 && dtype <= SGB_I32 ? SGB_ERR_DTYPE : SGB_ERR_INVALID_ARG,
                        "dtype is %" PRId32 ", but QR takes SGB_F32 (0) or SGB_F64 (3)", dtype);
    if (sgb_max(m, n) > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED,
                        "the matrices are %" PRId64 " x %" PRId64 ", and QR covers sides up to %d", m, n,
                        SGB_MAX_UNITS);
    *p = (SgbQrProblem){{.batch = batch, .rows = (int32_t)m, .reflectors = (int32_t)sgb_min(m, n)},
                        .width = (int32_t)n,
                        .doubles = dtype == SGB_F64};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, dtype);
    return SGB_OK;
}

// A batch of matrices, as the caller gave it.
typedef struct {
    const char *name, *ld_name, *stride_name;
    uint64_t base;
    int64_t rows, columns, ld, stride;
    bool written;
} Matrices;

// The view of empty matrices has no base.
static int32_t place(const SgbQrProblem *p, Matrices given, SgbOutline *outline, SgbView *view) {
    const int64_t size = p->doubles ? 8 : 4, batch = p->whole.batch;
    SGB_TRY(sgb_check_pitch(given.ld_name, &given.ld, given.rows));
    SGB_TRY(sgb_check_not_negative(given.stride_name, given.stride));
    const SgbRegion region = {given.name,
                              given.base,
                              (int)size,
                              batch,
                              batch ? given.columns : 0,
                              given.rows,
                              batch > 1 ? given.stride : 0,
                              given.columns > 1 ? given.ld : given.rows};
    SGB_TRY((given.written ? sgb_writes : sgb_reads)(outline, region));
    *view = region.rows && region.columns
                ? (SgbView){given.base, size, region.pitch * size, region.stride * size}
                : (SgbView){0};
    return SGB_OK;
}

static int32_t place_tau(SgbQrProblem *p, uint64_t tau, int64_t stride, bool written, SgbOutline *outline) {
    return place(p, (Matrices){"tau", "", "tau_stride", tau, p->whole.reflectors, 1, 0, stride, written},
                 outline, &p->whole.tau);
}

static int32_t check_factor(const void *given, void *problem, SgbOutline *outline) {
    SgbQrFactor f = *(const SgbQrFactor *)given;
    SgbQrProblem *p = problem;
    SGB_TRY(check_sizes(f.m, f.n, f.batch, f.dtype, p, outline));
    SGB_TRY(sgb_check_reserved(f.reserved));
    SGB_TRY(place(p, (Matrices){"a", "lda", "a_stride", f.a, f.m, f.n, f.lda, f.a_stride, true}, outline,
                  &p->whole.v));
    return place_tau(p, f.tau, f.tau_stride, true, outline);
}

static int32_t check_apply(const void *given, void *problem, SgbOutline *outline) {
    SgbQrApply a = *(const SgbQrApply *)given;
    SgbQrProblem *p = problem;
    SgbQrArgs *whole = &p->whole;
    SGB_TRY(check_sizes(a.m, a.n, a.batch, a.dtype, p, outline));
    const bool right = a.flags & SGB_QR_RIGHT, transposes = a.flags & SGB_QR_TRANSPOSE;
    whole->rows = (int32_t)(right ? a.n : a.m);
    whole->columns = (int32_t)(right ? a.m : a.n);
    if (a.flags & ~(SGB_QR_RIGHT | SGB_QR_TRANSPOSE))
        return sgb_fail(SGB_ERR_INVALID_ARG, "flags is 0x%" PRIx32 ", which has an unknown bit", a.flags);
    if (a.reflectors < 0 || a.reflectors > whole->rows)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "reflectors is %" PRId64 ", but a Q of order %" PRId32 " has from 0 to that many",
                        a.reflectors, whole->rows);
    whole->reflectors = (int32_t)a.reflectors;
    whole->backwards = right == transposes;
    SGB_TRY(place(p, (Matrices){"a", "lda", "a_stride", a.a, whole->rows, a.reflectors, a.lda, a.a_stride},
                  outline, &whole->v));
    SGB_TRY(place_tau(p, a.tau, a.tau_stride, false, outline));
    SGB_TRY(place(
        p, (Matrices){"c", "ldc", "c_stride", a.c, a.m, a.reflectors ? a.n : 0, a.ldc, a.c_stride, true},
        outline, &whole->c));
    if (right)
        whole->c = sgb_transposed(whole->c);
    return SGB_OK;
}

static int32_t check_materialize(const void *given, void *problem, SgbOutline *outline) {
    SgbQrMaterialize m = *(const SgbQrMaterialize *)given;
    SgbQrProblem *p = problem;
    SgbQrArgs *whole = &p->whole;
    SGB_TRY(check_sizes(m.m, m.n, m.batch, m.dtype, p, outline));
    SGB_TRY(sgb_check_choice("full", m.full, 0, 1, "a truth value"));
    whole->columns = !m.q ? 0 : m.full ? whole->rows : whole->reflectors;
    SGB_TRY(
        place(p, (Matrices){"a", "lda", "a_stride", m.a, m.m, m.n, m.lda, m.a_stride}, outline, &whole->v));
    if (m.q)
        SGB_TRY(place_tau(p, m.tau, m.tau_stride, false, outline));
    SGB_TRY(place(p, (Matrices){"q", "ldq", "q_stride", m.q, m.m, whole->columns, m.ldq, m.q_stride, true},
                  outline, &whole->c));
    whole->backwards = whole->triangular = whole->c.base != 0;
    return place(
        p, (Matrices){"r", "ldr", "r_stride", m.r, whole->reflectors, m.r ? m.n : 0, m.ldr, m.r_stride, true},
        outline, &p->r);
}

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    SgbCpu context = *cpu;
    sgb_qr_stages(problem, ((const SgbQrProblem *)problem)->doubles ? sgb_cpu_qr_f64 : sgb_cpu_qr_f32,
                  &context);
    return SGB_OK;
}

SGB_DESCRIPTOR(SgbQrFactor, reserved, offsetof(SgbQrFactor, force), .a = 1, .tau = 1);
SGB_DESCRIPTOR(SgbQrApply, flags, 0, .c = 1, .a = 1, .tau = 1);
SGB_DESCRIPTOR(SgbQrMaterialize, full, 0, .q = 1, .r = 1, .a = 1, .tau = 1);

SGB_OPERATION(qr_factor, SgbQrFactor, SgbQrProblem, SGB_FAMILY_QR, check_factor, on_cpu, sgb_choose_qr,
              sgb_emit_qr);
SGB_OPERATION(qr_apply, SgbQrApply, SgbQrProblem, SGB_FAMILY_QR, check_apply, on_cpu, sgb_choose_qr,
              sgb_emit_qr);
SGB_OPERATION(qr_materialize, SgbQrMaterialize, SgbQrProblem, SGB_FAMILY_QR, check_materialize, on_cpu,
              sgb_choose_qr, sgb_emit_qr);

const SgbOp sgb_qr_op = {"qr", SGB_FAMILY_QR, &sgb_qr_kernels,
                         (const SgbOperation *const[]){&qr_factor_operation, &qr_apply_operation,
                                                       &qr_materialize_operation, NULL}};
