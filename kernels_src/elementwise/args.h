// The arguments of an element-wise function. The host and the device both compile this file.
#ifndef SGB_KERNELS_ELEMENTWISE_ARGS_H
#define SGB_KERNELS_ELEMENTWISE_ARGS_H

#include "common/views.h"
#include "elementwise/table.h"

enum { SGB_MOST_DIMENSIONS = 8, SGB_MOST_TENSORS = 4, SGB_PACKED_RUNS = 2 };

// Dimensions go from the output's innermost, and strides are in bytes. With no base it is the number `value`.
typedef struct {
    uint64_t base;
    int64_t strides[SGB_MOST_DIMENSIONS];
    int32_t type;
    float value;
} SgbStrided;

typedef struct {
    SgbStrided tensors[SGB_MOST_TENSORS]; // the output, and then the operands
    int64_t sizes[SGB_MOST_DIMENSIONS];
    SgbDivisor extents[SGB_MOST_DIMENSIONS]; // on a GPU: the sizes, with the first in runs of eight
    int32_t rank, function;
    uint32_t runs;
    int32_t packed; // an activation on whole, aligned runs of one 16-bit type, in one dimension
    float p, q, r;
} SgbElementwiseArgs;

SGB_INLINE int sgb_is_activation(int function) {
    return function >= SGB_F_TANH && function <= SGB_F_GELU_TANH_BACKWARD;
}

#endif
