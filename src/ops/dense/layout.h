// Facts about a problem's memory and tiles that both choosing and laying out steps need.
#ifndef SGB_OPS_DENSE_LAYOUT_H
#define SGB_OPS_DENSE_LAYOUT_H

#include "ops/dense/problem.h"
#include "ops/dense/variants.h"

// Rewrites a problem, keeping its results, into one of the layouts that have kernels. Planners take only such
// problems.
void sgb_dense_normalise(SgbGemmProblem *problem);

SgbLayouts sgb_dense_layouts(const SgbGemmProblem *problem);

// An operand as rows of memory.
typedef struct {
    SgbOperandArgs args;
    int64_t matrices, rows, row_bytes;
} SgbStored;

SgbStored sgb_stored_rows(SgbOperandArgs place, int64_t matrices, int64_t rows, int64_t row_bytes);
SgbStored sgb_stored_a(const SgbGemmProblem *p);
SgbStored sgb_stored_b(const SgbGemmProblem *p);

// The same rows, each starting on 16 bytes or more, at `base`.
SgbStored sgb_aligned_copy(const SgbStored *operand, uint64_t base);
int64_t sgb_aligned_copy_bytes(const SgbStored *operand);

// Where split-K segments put their chains.
SgbView sgb_partials(const SgbGemmProblem *p, uint64_t base);
int64_t sgb_partials_bytes(const SgbGemmProblem *p);

// Whether the output and the addend can be accessed four aligned columns at a time.
bool sgb_goes_by_fours(const SgbGemmProblem *p);

// The SGB_STORE_ that the wgmma backend can use for a problem.
int sgb_tma_store(const SgbGemmProblem *p);

typedef struct {
    bool paired;           // a unit is two tiles
    int64_t down, across;  // units in one matrix
    int64_t splits, units; // units stop at INT64_MAX
} SgbTiling;

SgbTiling sgb_tiling(const SgbGemmProblem *p, const SgbVariant *variant, bool split_k);

// Blocks of the variant that one multiprocessor can hold.
int sgb_occupancy(const SgbDevice *device, const SgbVariant *variant, int shared_bytes);

#endif
