// Limits a planner to the variants that a `force` names.
#ifndef SGB_RUNTIME_FORCE_H
#define SGB_RUNTIME_FORCE_H

#include "runtime/registry.h"

typedef struct {
    uint64_t variants; // bit i for the op's variant i; 0 forces nothing
    const char *name;  // which outlives the caller's string
    int tier;          // calls on another one ignore it
    bool by_backend;
    bool optional; // a call that it does not cover runs unforced
} SgbForce;

static inline bool sgb_force_allows(const SgbForce *force, int variant) {
    return !force->variants || force->variants >> variant & 1;
}

static inline SgbForce sgb_force_on_tier(const SgbForce *force, int tier) {
    return force->tier == SGB_ANY_TIER || force->tier == tier ? *force : (SgbForce){0};
}

// The variants with this name or backend, which may be none.
SgbForce sgb_match_force(const SgbKernelTable *kernels, const char *name);

// Reads a descriptor's `force`, where "" forces nothing. With a `device`, that must have such a variant.
int32_t sgb_read_call_force(const SgbOp *op, const SgbDevice *device, const char *name, SgbForce *force);

// Reads an engine's `force`, which may be NULL, for every op.
int32_t sgb_read_engine_force(const SgbDevice *device, const char *name, SgbForce forces[SGB_OP_COUNT]);

// Records that no allowed kernel covers the call that the format describes, and gives SGB_ERR_UNCOVERED.
__attribute__((format(printf, 2, 3))) int32_t sgb_uncovered(const SgbForce *force, const char *format, ...);

#endif
