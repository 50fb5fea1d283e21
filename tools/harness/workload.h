// A case as the benchmark runs it: many times over, and checked on a sample of its results if they are
// costly.
#ifndef SGB_HARNESS_WORKLOAD_H
#define SGB_HARNESS_WORKLOAD_H

#include "harness/case.h"

typedef struct {
    Case c;
    int64_t copies; // of the buffers that rotate: 1, or as many as fill 400 MB
    // For each buffer: those copies, and an output's first contents.
    uint64_t rotating[SGB_MOST_REGIONS], pristine[SGB_MOST_REGIONS];
    bool *checked[SGB_MOST_REGIONS]; // for each page of an output, whether any result there is expected
} Workload;

// Takes the case over, stages it, and has the reference compute what will be checked.
Workload *workload_create(const Case *c, const SgbEngine *engine, const SgbEngine *reference);
void workload_free(Workload *workload);

// Enqueues what must go before call i, and gives that call's descriptor.
Descriptor workload_call(const Workload *workload, int64_t i);

// Restores the outputs, so that one call then gives the expected results.
void workload_reset(const Workload *workload);

// How far a baseline's first output, of `type`, may be from ours, in norm. With a `relative` of 0 all bytes
// must be equal.
typedef struct {
    int type;
    double relative;
    bool any_sign;
} Tolerance;

bool workload_is_right(const Workload *workload, Tolerance tolerance);

#endif
