// Quantised operations that have passed validation: what both the planner and the CPU engine take.
#ifndef SGB_BASE_QUANTIZED_H
#define SGB_BASE_QUANTIZED_H

#include "ops/dense/problem.h"
#include "quantized/codes.h"

typedef struct {
    SgbCodes matrix;
    SgbView values;
    bool one_scale; // for the whole matrix
} SgbCoding;

enum { SGB_ANY_VARIANT = -1, SGB_THROUGH_WORKSPACE = -2 };

typedef struct {
    SgbGemmProblem dense; // the GEMM that it equals, with no address for B, nor for an A of codes
    SgbCodes weights;
    SgbCodes activations; // if they are E4M3
    int force;            // a variant's index, or one of the two above
} SgbQuantizedProblem;

// Makes the values of an operand, which lie in `rows`, the dense GEMM's A or B.
static inline void sgb_give_values(SgbGemmProblem *dense, bool weights, SgbView rows) {
    *(weights ? &dense->b : &dense->a) =
        weights && dense->b_layout == SGB_K_MAJOR ? sgb_transposed(rows) : rows;
}

#endif
