// A tensor map in a kernel's arguments. The host and the device both compile this file.
#ifndef SGB_KERNELS_ARCH_TENSOR_MAP_H
#define SGB_KERNELS_ARCH_TENSOR_MAP_H

#include "common/views.h"

enum { SGB_MAX_MAP_RANK = 5 };
enum { SGB_RAGGED_ROWS = 1 << 30 }; // see tma.cuh

typedef struct {
    SGB_ALIGNED(64) uint64_t opaque[16];
} SgbTensorMap;

#endif
