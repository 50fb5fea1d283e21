// What one tensor-core instruction computes, as plain loops.
#ifndef SGB_CPU_TENSOR_CORE_H
#define SGB_CPU_TENSOR_CORE_H

#include "common/numbers.h"
#include "sgemm_bi/core.h"

enum { SGB_LONGEST_TENSOR_BLOCK = 16 };

// L, F and the floor of docs/contract.md.
typedef struct {
    int terms, fraction_bits, least_exponent;
    int kept_bits; // of the sum, after its point
} SgbTensorModel;

SgbTensorModel sgb_tensor_model(int arithmetic);

// Of sm_90's FP8 tensor cores. No sum comes near the floor.
enum { SGB_FP8_TERMS = 32, SGB_FP8_BITS = 13 };
#define SGB_FP8_MODEL ((SgbTensorModel){SGB_FP8_TERMS, SGB_FP8_BITS, -126, SGB_FP8_BITS})

// The exponent that a subnormal of this type has.
static inline int sgb_least_exponent(int type) {
    return type == SGB_E4M3 ? -6 : type == SGB_TYPE_F16 ? -14 : -126;
}

// c plus up to model->terms products of values of `type`.
float sgb_tensor_block(const SgbTensorModel *model, int type, const float *a, const float *b, int count,
                       float c);

#endif
