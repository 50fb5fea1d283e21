// A dense GEMM that has passed validation: what both the planner and the CPU engine take.
#ifndef SGB_BASE_PROBLEM_H
#define SGB_BASE_PROBLEM_H

#include <stdbool.h>

#include "base/sizes.h"
#include "dense/args.h"

typedef struct {
    // A is m x k and B is k x n, whatever their layouts. A view that is not read has a base of 0.
    SgbView out, a, b, c;
    int32_t a_layout, b_layout;
    int64_t batch, m, n;
    int64_t k;       // 0 if alpha is 0
    int64_t segment; // from 1 to k, unless k is 0
    float alpha, beta;
    int32_t tier;
} SgbGemmProblem;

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

static inline int64_t sgb_segment_count(const SgbGemmProblem *p) {
    return p->k ? sgb_ceil_div(p->k, p->segment) : 0;
}

static inline bool sgb_same_view(const SgbView *a, const SgbView *b) {
    return a->base == b->base && a->type == b->type && a->row == b->row && a->column == b->column &&
           a->batch == b->batch;
}

static inline bool sgb_accumulates(const SgbGemmProblem *p) {
    return p->beta == 1.0F && sgb_same_view(&p->c, &p->out);
}

static inline bool sgb_writes_nothing(const SgbGemmProblem *p) {
    return p->m == 0 || p->n == 0 || (p->k == 0 && sgb_accumulates(p));
}

#endif
