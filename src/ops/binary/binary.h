// A 1-bit GEMM that has passed validation: what both the planner and the CPU engine take.
#ifndef SGB_BASE_BINARY_H
#define SGB_BASE_BINARY_H

#include "binary/args.h"
#include "ops/quantized/quantized.h"

typedef struct {
    SgbGemmProblem outputs; // its sizes, with k in bits, its output and its bias
    SgbCodes x, w;
    SgbBinaryForm form;
    int force; // a variant's index, or SGB_ANY_VARIANT
} SgbBinaryProblem;

#endif
