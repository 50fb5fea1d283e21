// Making the views and divisors that kernels and CPU routines take.
#ifndef SGB_BASE_VIEWS_H
#define SGB_BASE_VIEWS_H

#include "base/sizes.h"
#include "common/views.h"

static inline SgbView sgb_transposed(SgbView view) {
    return (SgbView){view.base, view.column, view.row, view.batch, view.type};
}

// `pitch` counts elements.
static inline SgbView sgb_row_major(uint64_t base, int type, int64_t pitch) {
    return (SgbView){base, sgb_times(pitch, sgb_type_size(type)), sgb_type_size(type), 0, type};
}

static inline SgbDivisor sgb_divisor(int64_t value) {
    const uint64_t by = (uint64_t)value;
    const uint32_t shift = by > 1 ? 64 - (uint32_t)__builtin_clzll(by - 1) : 0;
    return (SgbDivisor){(uint32_t)by, (uint32_t)((((1ULL << shift) - by) << 32) / by + 1), shift};
}

static inline bool sgb_same_view(const SgbView *a, const SgbView *b) {
    return a->base == b->base && a->type == b->type && a->row == b->row && a->column == b->column &&
           a->batch == b->batch;
}

#endif
