// What an operation chooses its kernels from.
#ifndef SGB_RUNTIME_PLANNER_H
#define SGB_RUNTIME_PLANNER_H

#include "base/sizes.h"
#include "runtime/force.h"

enum { SGB_WORKSPACE_ALIGNMENT = 256 };

typedef struct {
    const SgbDevice *device;
    SgbForce force;                // of this call
    const SgbForce *engine_forces; // by op, for one that runs another's kernels
    int64_t workspace_bytes;       // on offer; INT64_MAX for any
    int64_t reserved;              // more than is on offer if the operation cannot do without
} SgbPlanner;

// The most that sgb_reserve() could give now.
static inline int64_t sgb_spare_bytes(const SgbPlanner *planner) {
    return sgb_max(planner->workspace_bytes - sgb_round_up(planner->reserved, SGB_WORKSPACE_ALIGNMENT), 0);
}

// Gives the offset of the next bytes of the workspace, on SGB_WORKSPACE_ALIGNMENT.
static inline uint64_t sgb_reserve(SgbPlanner *planner, int64_t bytes) {
    const int64_t offset = sgb_round_up(planner->reserved, SGB_WORKSPACE_ALIGNMENT);
    if (bytes)
        planner->reserved = sgb_plus(offset, bytes);
    return (uint64_t)offset;
}

#endif
