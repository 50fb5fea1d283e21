// The entry points of the grouped GEMM, and their checks.
#include "sgemm_bi/grouped.h"

#include "ops/grouped/grouped.h"

static int32_t check_numbers(const SgbGroupedProduct *g) {
    const struct {
        const char *name;
        int64_t value;
    } sizes[] = {
        {"m", g->m}, {"k", g->k}, {"n", g->n}, {"groups", g->groups}, {"group_stride", g->group_stride}};
    for (size_t i = 0; i < SGB_COUNT(sizes); i++) {
        SGB_TRY(sgb_check_not_negative(sizes[i].name, sizes[i].value));
        if (i + 1 < SGB_COUNT(sizes) && sizes[i].value > SGB_MAX_UNITS)
            return sgb_fail(SGB_ERR_UNCOVERED, "%s is %" PRId64 ", and a grouped GEMM covers up to %d",
                            sizes[i].name, sizes[i].value, SGB_MAX_UNITS);
    }
    SGB_TRY(
        sgb_check_choice("operation", g->operation, SGB_FORWARD, SGB_BACKWARD_DX, "one of a layer's GEMMs"));
    SGB_TRY(sgb_check_choice("transposed", g->transposed, 0, 1, "a truth value"));
    SGB_TRY(sgb_check_dtype("dtype", g->dtype));
    SGB_TRY(sgb_check_dtype("out_dtype", g->out_dtype));
    SGB_TRY(sgb_check_tier(g->tier, g->dtype));
    SGB_TRY(sgb_check_reserved(g->reserved));
    SGB_TRY(sgb_check_segment(g->segment));
    if (g->segment && (g->operation != SGB_BACKWARD_DW || g->out_dtype != SGB_F32))
        return sgb_fail(SGB_ERR_INVALID_ARG, "segment is %" PRId64 ", which only an f32 dW takes",
                        g->segment);
    return SGB_OK;
}

// One matrix, or one for each group.
typedef struct {
    const char *name, *ld_name;
    uint64_t base;
    int type;
    int64_t rows, columns, ld;
    bool grouped, written;
} Matrices;

static int32_t place(const SgbGroupedProduct *g, Matrices given, SgbOutline *outline, SgbView *view) {
    SGB_TRY(sgb_check_pitch(given.ld_name, &given.ld, given.columns));
    const int64_t count = given.grouped ? g->groups : 1, size = sgb_type_size(given.type);
    const int64_t stride = count < 2         ? 0
                           : g->group_stride ? g->group_stride
                                             : sgb_times(given.rows, given.ld);
    const SgbRegion region = {given.name,
                              given.base,
                              (int)size,
                              count,
                              count ? given.rows : 0,
                              given.columns,
                              stride,
                              given.rows > 1 ? given.ld : given.columns};
    SGB_TRY((given.written ? sgb_writes : sgb_reads)(outline, region));
    *view = region.rows && region.columns
                ? (SgbView){given.base, region.pitch * size, size, stride * size, given.type}
                : (SgbView){.type = given.type};
    return SGB_OK;
}

static int32_t check(const void *given, void *problem, SgbOutline *outline) {
    SgbGroupedProduct g = *(const SgbGroupedProduct *)given;
    SgbGroupedProblem *p = problem;
    SGB_TRY(check_numbers(&g));
    const bool dw = g.operation == SGB_BACKWARD_DW, forward = g.operation == SGB_FORWARD;
    const int64_t down = g.transposed ? g.n : g.k, across = g.transposed ? g.k : g.n; // of stored weights
    SgbView out, a, b;
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("offsets", g.offsets, 4, 1, g.groups, 0)));
    SGB_TRY(place(&g, (Matrices){"a", "lda", g.a, g.dtype, g.m, forward ? g.k : g.n, g.lda}, outline, &a));
    SGB_TRY(place(&g, (Matrices){"b", "ldb", g.b, g.dtype, dw ? g.m : down, dw ? g.k : across, g.ldb, !dw},
                  outline, &b));
    SGB_TRY(place(&g,
                  (Matrices){"out", "ldout", g.out, g.out_dtype, dw ? down : g.m,
                             dw        ? across
                             : forward ? g.n
                                       : g.k,
                             g.ldout, dw, true},
                  outline, &out));

    *p = (SgbGroupedProblem){{out, .batch = g.groups, .alpha = 1, .beta = 1, .tier = g.tier},
                             {g.offsets, (int32_t)g.groups}};
    SgbGemmProblem *dense = &p->dense;
    const bool k_major = !dw && forward == g.transposed;
    dense->a = dw ? sgb_transposed(g.transposed ? a : b) : a;
    dense->b = k_major ? sgb_transposed(b) : dw && !g.transposed ? a : b;
    dense->a_layout = dw ? SGB_MN_MAJOR : SGB_K_MAJOR;
    dense->b_layout = k_major ? SGB_K_MAJOR : SGB_MN_MAJOR;
    dense->m = dw ? down : g.m;
    dense->n = dw ? across : forward ? g.n : g.k;
    dense->k = dw ? g.m : forward ? g.k : g.n;
    dense->segment = sgb_max(g.segment ? sgb_min(g.segment, dense->k) : dense->k, 1);
    outline->guarantee = sgb_fixed_order(g.tier, g.dtype);
    return SGB_OK;
}

SGB_DESCRIPTOR(SgbGroupedProduct, reserved, offsetof(SgbGroupedProduct, force), .out = 1, .a = 1, .b = 1,
               .offsets = 1);
SGB_OPERATION(grouped_product, SgbGroupedProduct, SgbGroupedProblem, SGB_FAMILY_GROUPED, check,
              sgb_cpu_grouped_gemm, sgb_choose_grouped_gemm, sgb_emit_grouped_gemm);

const SgbOp sgb_grouped_op = {"grouped", SGB_FAMILY_GROUPED, &sgb_grouped_kernels,
                              (const SgbOperation *const[]){&grouped_product_operation, NULL}};
