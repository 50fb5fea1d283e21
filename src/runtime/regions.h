// The memory that a batch of matrices covers, and the checks that every operation makes on it.
#ifndef SGB_RUNTIME_REGIONS_H
#define SGB_RUNTIME_REGIONS_H

#include <stdbool.h>
#include <stdint.h>

// Sizes and strides count elements. A region with no rows or no columns is never touched.
typedef struct {
    const char *name;
    uint64_t base;
    int element_bytes;
    int64_t matrices, rows, columns;
    int64_t stride, pitch;
    int64_t piece, step; // optional: a row touches only pieces of so many elements, which start `step` apart
} SgbRegion;

// A region that is touched needs an address that is aligned to its element, and an end that exists.
int32_t sgb_check_region(const SgbRegion *region);

// Fails if two of an output's matrices share an element.
int32_t sgb_check_distinct(const SgbRegion *output);

// Fails if checked regions may share a byte. Column ranges of one larger matrix are told apart.
int32_t sgb_check_apart(const SgbRegion *written, const SgbRegion *other);

#endif
