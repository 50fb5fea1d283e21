// A benchmark case's random data on the GPU, and the check of its result.
#ifndef SGB_TOOL_WORKLOAD_H
#define SGB_TOOL_WORKLOAD_H

#include "suites.h"

typedef struct {
    const SgbEngine *engine;
    const Case *of;
    SgbProduct product;
    int64_t weight_copies, weight_stride; // in bytes
    // The rows and columns that are checked, and the CPU engine's results there.
    int64_t *rows, *columns, row_count, column_count;
    void *expected;
} Workload;

// `dtype` replaces the case's own. Where M is at most 128, the weights have copies that fill 400 MB,
// so that calls which rotate through them find none in L2.
Workload workload_create(const SgbEngine *engine, const SgbEngine *reference, const Case *of, int dtype);
void workload_free(Workload *workload);

// The product of the i-th call.
SgbProduct workload_call(const Workload *workload, int64_t i);

// Restores the output, so that one call 0 then gives the expected results.
void workload_reset(const Workload *workload);

// Byte for byte, or, for a baseline, within rounding.
bool workload_is_right(const Workload *workload, bool exactly);

// For weights of this size: 1, or as many as fill 400 MB.
int64_t workload_copies(const Case *of, int64_t bytes);

// The checked rows of a matrix on the GPU, one after another. Free them.
void *workload_sample(const Workload *workload, bool columns, uint64_t matrix, int64_t row_bytes);

// Fills a buffer on the GPU with seeded, nearly normal values.
void workload_fill(const SgbEngine *engine, uint64_t to, int type, int64_t count, int64_t start);

// Frees the random numbers that all workloads draw from.
void workload_release_pools(const SgbEngine *engine);

#endif
