// Strided matrices, and division by constants. The host and the device both compile this file.
#ifndef SGB_KERNELS_COMMON_VIEWS_H
#define SGB_KERNELS_COMMON_VIEWS_H

#include "common/numbers.h"

#ifdef __cplusplus
#define SGB_ALIGNED(bytes) alignas(bytes)
#else
#define SGB_ALIGNED(bytes) _Alignas(bytes)
#endif

// Whether an operand's rows in memory run along the reduction or across it.
enum { SGB_K_MAJOR, SGB_MN_MAJOR };

// A batch of matrices with any strides, in bytes. A base of 0 means that there is none.
typedef struct {
    uint64_t base;
    int64_t row, column, batch;
    int32_t type;
} SgbView;

SGB_INLINE uint64_t sgb_address(const SgbView *view, int64_t matrix, int64_t row, int64_t column) {
    return view->base + (uint64_t)(matrix * view->batch + row * view->row + column * view->column);
}

// A tensor of [batch, heads, rows, width], with strides in bytes.
typedef struct {
    uint64_t base;
    int64_t batch, head, row;
} SgbHeadsView;

// Division of a number below 2^31 by a multiplication and a shift.
typedef struct {
    uint32_t value, multiplier, shift;
} SgbDivisor;

SGB_INLINE uint32_t sgb_divide(uint32_t number, const SgbDivisor *by) {
    return ((uint32_t)((uint64_t)number * by->multiplier >> 32) + number) >> by->shift;
}

#endif
