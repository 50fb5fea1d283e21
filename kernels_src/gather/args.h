// The arguments of a weighted sum of gathered rows. The host and the device both compile this file.
#ifndef SGB_KERNELS_GATHER_ARGS_H
#define SGB_KERNELS_GATHER_ARGS_H

#include "common/doubles.h"

enum { SGB_GATHER_ROWS = 4 }; // that share the terms of a GPU's thread

typedef struct {
    uint64_t out, x, starts, sources, weights;
    int64_t rows, length, out_length, terms, inner;
    int32_t type, out_type;
} SgbGatherArgs;

// No start can lead outside the terms.
SGB_INLINE int64_t sgb_first_term(const SgbGatherArgs *args, int64_t place) {
    const int64_t start = ((const int64_t *)sgb_pointer(args->starts))[place];
    return start < 0 ? 0 : start > args->terms ? args->terms : start;
}

// -1 if the term is left out.
SGB_INLINE int64_t sgb_term_source(const SgbGatherArgs *args, int64_t term) {
    const int64_t source = ((const int64_t *)sgb_pointer(args->sources))[term];
    return (uint64_t)source < (uint64_t)args->length ? source : -1;
}

SGB_INLINE double sgb_term_weight(const SgbGatherArgs *args, int64_t term) {
    return args->weights ? ((const double *)sgb_pointer(args->weights))[term] : 1.0;
}

#endif
