// The contract as plain loops. Everything else is tested against these.
#ifndef SGB_OPS_DENSE_CPU_PLAIN_H
#define SGB_OPS_DENSE_CPU_PLAIN_H

#include "cpu/tensor_core.h"
#include "ops/dense/problem.h"

typedef struct {
    int64_t matrix, row, column;
} SgbElement;

static inline float sgb_chain_start(const SgbGemmProblem *p, SgbElement at) {
    return p->continues ? sgb_load(p->c.type, sgb_address(&p->c, at.matrix, at.row, at.column)) : 0.0F;
}

// beta C.
float sgb_start_value(const SgbGemmProblem *p, SgbElement at);

void sgb_plain_element(const SgbGemmProblem *p, const SgbTensorModel *model, SgbElement at);

#endif
