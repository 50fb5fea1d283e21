// The arguments of the functions and folds in f64. The host and the device both compile this file.
#ifndef SGB_KERNELS_WIDE_ARGS_H
#define SGB_KERNELS_WIDE_ARGS_H

#include "common/doubles.h"

// With no base it is the number `value`.
typedef struct {
    uint64_t base;
    double value;
    int32_t type, step;
} SgbWideInput;

typedef struct {
    uint64_t out;
    SgbWideInput inputs[3];
    int64_t count;
    int32_t function, out_type;
} SgbMapArgs;

SGB_INLINE double sgb_wide_input(const SgbWideInput *input, int64_t index) {
    return input->base ? sgb_load_wide(input->type, input->base, index * input->step) : input->value;
}

typedef struct {
    uint64_t out, a, b;
    int64_t count;
    int32_t type;
} SgbComplexArgs;

// Every product is rounded, so the operands commute. GCC's vectoriser fuses the plain formula whatever
// -ffp-contract says, but not products that are written as multiply-adds.
SGB_INLINE void sgb_multiply_complex(const SgbComplexArgs *args, int type, int64_t i) {
    const double p = sgb_load_wide(type, args->a, 2 * i), q = sgb_load_wide(type, args->a, 2 * i + 1);
    const double r = sgb_load_wide(type, args->b, 2 * i), s = sgb_load_wide(type, args->b, 2 * i + 1);
    const double real = fma(p, r, -0.0) - fma(q, s, -0.0), imaginary = fma(p, s, -0.0) + fma(q, r, -0.0);
    sgb_store_wide(type, args->out, 2 * i, real);
    sgb_store_wide(type, args->out, 2 * i + 1, imaginary);
}

enum { SGB_FOLD_GROUP = 32 };

// One level. With `running`, `out` is like x, and `before` has the next level's running values, if there is
// one. Otherwise `out` gets each group's total.
typedef struct {
    uint64_t out, x, before;
    int64_t rows, length, inner;
    int32_t type, out_type, multiplies, running;
} SgbWideFoldArgs;

SGB_INLINE double sgb_fold_start(const SgbWideFoldArgs *args) {
    return args->multiplies ? 1.0 : 0.0;
}

SGB_INLINE double sgb_folded(const SgbWideFoldArgs *args, double a, double b) {
    return args->multiplies ? a * b : a + b;
}

SGB_INLINE int64_t sgb_fold_groups(int64_t length) {
    return length > SGB_FOLD_GROUP ? (length - 1) / SGB_FOLD_GROUP + 1 : 1;
}

#endif
