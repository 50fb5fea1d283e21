// The contract as plain loops. Everything else is tested against these.
#ifndef SGB_CPU_PLAIN_H
#define SGB_CPU_PLAIN_H

#include "ops/dense/problem.h"

// A arithmetic's L, F and floor.
typedef struct {
    int terms, fraction_bits, least_exponent;
} SgbTensorModel;

SgbTensorModel sgb_tensor_model(int arithmetic);

// The exponent that a subnormal of this type has.
static inline int sgb_least_exponent(int type) {
    return type == SGB_TYPE_F16 ? -14 : -126;
}

// c plus up to model->terms products of values of `type`.
float sgb_tensor_block(const SgbTensorModel *model, int type, const float *a, const float *b, int count,
                       float c);

typedef struct {
    int64_t matrix, row, column;
} SgbElement;

// The chain of the segment that starts at term `first`.
float sgb_plain_chain(const SgbGemmProblem *p, const SgbTensorModel *model, SgbElement at, int64_t first);

// beta C.
float sgb_start_value(const SgbGemmProblem *p, SgbElement at);

void sgb_plain_element(const SgbGemmProblem *p, const SgbTensorModel *model, SgbElement at);

#endif
