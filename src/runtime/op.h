// An op is a folder of src/ops/: a few operations and their kernels, which are loaded together.
#ifndef SGB_RUNTIME_OP_H
#define SGB_RUNTIME_OP_H

#include "base/device.h"
#include "jit/spec.h"

enum { SGB_ANY_TIER = -1, SGB_MOST_VARIANTS = 64 };

// One of the ways to run an operation, which all give the same bits.
typedef struct {
    const char *name;
    const char *backend; // "fma", "mma", "wgmma" or ""
    int tier;            // of the calls that it is for, or SGB_ANY_TIER
} SgbVariantName;

// For an op with one way to run each call.
static inline SgbVariantName sgb_no_variant(int index) {
    (void)index;
    return (SgbVariantName){0};
}

// An op numbers its kernels by slots, some of which may be empty.
typedef struct {
    int (*slots)(void);
    // False if this device has no kernel in the slot.
    bool (*describe)(const SgbDevice *device, int slot, SgbKernelSpec *spec);
    // Past the last variant, the name is NULL.
    SgbVariantName (*variant)(int index);
    // NULL if every device has every variant.
    bool (*has_variant)(const SgbDevice *device, int index);
} SgbKernelTable;

typedef struct SgbOperation SgbOperation;

typedef struct {
    const char *name; // of its folder
    uint32_t family;  // its SGB_FAMILY_ bit
    const SgbKernelTable *kernels;
    const SgbOperation *const *operations; // up to a NULL
    uint32_t needs;                        // the ops whose kernels its plans run too
    bool obeys_engine;                     // a call that the engine's `force` does not cover is refused
} SgbOp;

#endif
