#include "ops/dense/layout.h"

#include "runtime/planner.h"

// Elements. With fewer, sharing them does not repay starting clusters (H200, dW at 2048,768,512).
static const double LEAST_PAIRED_LOADS = 32e6;

void sgb_dense_normalise(SgbGemmProblem *p) {
    // A contiguous vector lies along the reduction, whichever way it was described.
    const int size = sgb_type_size(p->b.type);
    if (p->a_layout == SGB_MN_MAJOR && p->m == 1 && p->a.column == size)
        p->a_layout = SGB_K_MAJOR;
    if (p->a_layout == SGB_K_MAJOR && p->n == 1 && p->b.row == size)
        p->b_layout = SGB_K_MAJOR;
    if (p->a_layout == SGB_MN_MAJOR && p->b_layout == SGB_K_MAJOR) {
        // out^T = B^T A^T has the same terms in the same order.
        const SgbGemmProblem given = *p;
        p->a = sgb_transposed(given.b);
        p->b = sgb_transposed(given.a);
        p->c = sgb_transposed(given.c);
        p->out = sgb_transposed(given.out);
        p->m = given.n;
        p->n = given.m;
        p->a_layout = SGB_K_MAJOR;
        p->b_layout = SGB_MN_MAJOR;
    }
}

SgbLayouts sgb_dense_layouts(const SgbGemmProblem *p) {
    if (p->a_layout == SGB_K_MAJOR)
        return p->b_layout == SGB_K_MAJOR ? SGB_NT : SGB_NN;
    return p->a_layout == SGB_ONES ? SGB_ONES_N : SGB_TN;
}

static uint64_t end_of(const SgbStored *s) {
    return s->args.base +
           (uint64_t)((s->matrices - 1) * s->args.batch + (s->rows - 1) * s->args.pitch + s->row_bytes);
}

SgbStored sgb_stored_rows(SgbOperandArgs place, int64_t matrices, int64_t rows, int64_t row_bytes) {
    SgbStored operand = {place, matrices, rows, row_bytes};
    if (rows == 1)
        operand.args.pitch = sgb_round_up(row_bytes, 16);
    operand.args.alignment =
        sgb_power_of_two_in(place.base | (uint64_t)operand.args.pitch | (uint64_t)place.batch, 16);
    operand.args.end = end_of(&operand);
    return operand;
}

// The rows of `view` are indices of the output, and its columns are terms.
static SgbStored stored(const SgbGemmProblem *p, SgbView view, int layout, int64_t extent) {
    if (layout == SGB_ONES)
        return (SgbStored){.args.alignment = 16};
    const bool k_major = layout == SGB_K_MAJOR;
    return sgb_stored_rows((SgbOperandArgs){view.base, k_major ? view.row : view.column, view.batch},
                           view.batch ? p->batch : 1, k_major ? extent : p->k,
                           (k_major ? p->k : extent) * sgb_type_size(view.type));
}

SgbStored sgb_stored_a(const SgbGemmProblem *p) {
    return stored(p, p->a, p->a_layout, p->m);
}

SgbStored sgb_stored_b(const SgbGemmProblem *p) {
    return stored(p, sgb_transposed(p->b), p->b_layout, p->n);
}

// Long rows start on a cache line, so that a tile's row never straddles two.
static int64_t aligned_pitch(int64_t row_bytes) {
    return sgb_round_up(row_bytes, row_bytes > 512 ? 128 : 16);
}

SgbStored sgb_aligned_copy(const SgbStored *operand, uint64_t base) {
    SgbStored copy = *operand;
    const int64_t pitch = aligned_pitch(operand->row_bytes);
    copy.args = (SgbOperandArgs){base, pitch, operand->args.batch ? operand->rows * pitch : 0, 16};
    copy.args.end = end_of(&copy);
    return copy;
}

int64_t sgb_aligned_copy_bytes(const SgbStored *operand) {
    return sgb_round_up(sgb_times(operand->matrices * operand->rows, aligned_pitch(operand->row_bytes)),
                        SGB_WORKSPACE_ALIGNMENT);
}

SgbView sgb_partials(const SgbGemmProblem *p, uint64_t base) {
    const int64_t pitch = aligned_pitch(sgb_times(p->n, 4));
    return (SgbView){base, pitch, 4, sgb_times(p->m, pitch), SGB_TYPE_F32};
}

int64_t sgb_partials_bytes(const SgbGemmProblem *p) {
    return sgb_times(sgb_times(p->batch, sgb_segment_count(p)), sgb_partials(p, 0).batch);
}

// Whether the columns are contiguous and every row starts on a multiple of `bytes`.
static bool rows_start_on(const SgbView *view, int bytes) {
    return view->column == sgb_type_size(view->type) &&
           sgb_power_of_two_in(view->base | (uint64_t)view->row | (uint64_t)view->batch, bytes) == bytes;
}

bool sgb_goes_by_fours(const SgbGemmProblem *p) {
    return rows_start_on(&p->out, 4 * sgb_type_size(p->out.type)) &&
           (!p->c.base || rows_start_on(&p->c, 4 * sgb_type_size(p->c.type)));
}

int sgb_tma_store(const SgbGemmProblem *p) {
    // TMA writes whole 16-byte chunks, and its strides have 40 bits.
    if (!rows_start_on(&p->out, 16) || p->n * p->out.column % 16 || (p->out.row | p->out.batch) >> 40)
        return SGB_STORE_GENERAL;
    if (p->alpha == 1.0F && p->out.type == SGB_TYPE_F32 && sgb_accumulates(p))
        return SGB_STORE_ADD;
    // It adds later segments without scaling them.
    if (sgb_addend(p).row || (p->alpha != 1.0F && p->segment < p->k))
        return SGB_STORE_GENERAL;
    return SGB_STORE_COPY;
}

SgbTiling sgb_tiling(const SgbGemmProblem *p, const SgbVariant *variant, bool split_k) {
    SgbTiling tiling = {false, sgb_ceil_div(p->m, variant->tile_m), sgb_ceil_div(p->n, variant->tile_n),
                        split_k ? sgb_segment_count(p) : 1, 0};
    const double loads =
        (double)(tiling.down * tiling.across * p->batch) * (double)p->k * (variant->tile_m + variant->tile_n);
    // An odd tile's partner does useless work, which only a long column of pairs repays.
    // Small tiles gain only where few of them share a B that comes from memory, or all read the same B.
    tiling.paired = variant->traits & SGB_PAIRS && loads >= LEAST_PAIRED_LOADS &&
                    (variant->tile_m >= 128 || tiling.down <= 4 || tiling.across == 1) &&
                    (tiling.down % 2 == 0 || tiling.down > 32);
    tiling.down = (tiling.down + tiling.paired) >> tiling.paired;
    tiling.units = sgb_times(sgb_times(tiling.down * tiling.across, tiling.splits), p->batch);
    return tiling;
}

int sgb_occupancy(const SgbDevice *device, const SgbVariant *variant, int shared_bytes) {
    const int reserved = 1024; // by the driver, for each block
    return (int)sgb_min(variant->blocks, (device->shared_bytes + reserved) / (shared_bytes + reserved));
}
