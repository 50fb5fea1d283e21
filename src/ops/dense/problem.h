// A dense GEMM that has passed validation: what both the planner and the CPU engine take.
#ifndef SGB_OPS_DENSE_PROBLEM_H
#define SGB_OPS_DENSE_PROBLEM_H

#include <stdbool.h>

#include "base/views.h"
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
    bool continues;       // the one segment's chain starts from C, and nothing is added to it
    int32_t widened_from; // on a CPU alone: a 16-bit type, if A and B are f32 copies of its values
} SgbGemmProblem;

// The type whose products the tensor cores form.
static inline int sgb_operand_type(const SgbGemmProblem *p) {
    return p->widened_from ? p->widened_from : p->b.type;
}

static inline int64_t sgb_segment_count(const SgbGemmProblem *p) {
    return p->k ? sgb_ceil_div(p->k, p->segment) : 0;
}

// C, if it is added to the chains.
static inline SgbView sgb_addend(const SgbGemmProblem *p) {
    return p->continues ? (SgbView){0} : p->c;
}

static inline bool sgb_accumulates(const SgbGemmProblem *p) {
    return p->beta == 1.0F && !p->continues && sgb_same_view(&p->c, &p->out);
}

static inline bool sgb_writes_nothing(const SgbGemmProblem *p) {
    return p->m == 0 || p->n == 0 || (p->k == 0 && sgb_accumulates(p));
}

#endif
