// What a check learns besides the problem: the memory that the call touches, and what it guarantees.
#ifndef SGB_RUNTIME_OUTLINE_H
#define SGB_RUNTIME_OUTLINE_H

#include "runtime/regions.h"
#include "sgemm_bi/core.h"

enum { SGB_MOST_REGIONS = 16 };

// As in SgbPlanInfo.
typedef struct {
    int32_t tier, math_dtype, accumulator_dtype;
    bool run_to_run, batch_invariant;
} SgbGuarantee;

// Of terms that are added in a written order, whatever the batch. Integers and f64 keep their type, and the
// rest are summed in f32.
static inline SgbGuarantee sgb_fixed_order(int32_t tier, int32_t dtype) {
    const int32_t sum = dtype == SGB_F64 || dtype == SGB_I32 ? dtype : SGB_F32;
    return (SgbGuarantee){tier, tier == SGB_TIER_TENSOR ? dtype : sum, sum, true, true};
}

typedef struct {
    int count;
    bool has_work; // set once a written region has elements
    SgbGuarantee guarantee;
    bool written[SGB_MOST_REGIONS];
    SgbRegion regions[SGB_MOST_REGIONS];
} SgbOutline;

// Leaves the regions unset, which are most of its bytes.
static inline void sgb_start_outline(SgbOutline *outline) {
    outline->count = 0;
    outline->has_work = false;
    outline->guarantee = (SgbGuarantee){0};
}

// Check a region, also against those before it, and list it unless it is empty.
int32_t sgb_reads(SgbOutline *outline, SgbRegion region);
int32_t sgb_writes(SgbOutline *outline, SgbRegion region);

static inline SgbRegion sgb_matrix_region(const char *name, uint64_t base, int element_bytes, int64_t rows,
                                          int64_t columns, int64_t pitch) {
    return (SgbRegion){name, base, element_bytes, 1, rows, columns, 0, pitch};
}

// Empty if there is no address.
static inline SgbRegion sgb_optional_vector(const char *name, uint64_t base, int element_bytes,
                                            int64_t length) {
    return sgb_matrix_region(name, base, element_bytes, base != 0, length, length);
}

#endif
