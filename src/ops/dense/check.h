// Validation of dense GEMMs.
#ifndef SGB_OPS_DENSE_CHECK_H
#define SGB_OPS_DENSE_CHECK_H

#include "ops/dense/problem.h"
#include "runtime/operation.h"
#include "sgemm_bi/dense.h"

// A general GEMM, with the names that the caller knows its parts by.
typedef struct {
    SgbProduct product;
    bool ones; // A is all ones, and is stored nowhere
    const char *out, *a, *b, *c, *ldb;
} SgbDenseRequest;

// The problem comes out normalised.
int32_t sgb_dense_check(const SgbDenseRequest *request, SgbGemmProblem *problem, SgbOutline *outline);

#endif
