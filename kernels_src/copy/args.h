// The arguments of a copy. The host and the device both compile this file.
#ifndef SGB_KERNELS_COPY_ARGS_H
#define SGB_KERNELS_COPY_ARGS_H

#include "common/numbers.h"

typedef struct {
    uint64_t out, x, indices;
    int64_t rows, length, x_rows, ldout, ldx;
    int32_t type, out_type;
    float value;
} SgbCopyArgs;

// 0 where x lacks the row.
SGB_INLINE uint64_t sgb_copied_from(const SgbCopyArgs *args, int64_t row, int64_t column) {
    const int64_t source = args->indices ? ((const int64_t *)sgb_pointer(args->indices))[row] : row;
    return source >= 0 && source < args->x_rows
               ? args->x + (uint64_t)((source * args->ldx + column) * sgb_type_size(args->type))
               : 0;
}

SGB_INLINE uint64_t sgb_copied_to(const SgbCopyArgs *args, int64_t row, int64_t column) {
    return args->out + (uint64_t)((row * args->ldout + column) * sgb_type_size(args->out_type));
}

#endif
