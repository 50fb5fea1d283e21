// Runs and plans any operation from its three parts: a check, a CPU routine and a planner.
#ifndef SGB_OPS_OPERATION_H
#define SGB_OPS_OPERATION_H

#include "base/error.h"
#include "runtime/checks.h"
#include "runtime/plan.h"
#include "runtime/regions.h"

enum { SGB_MOST_REGIONS = 12, SGB_MOST_PROBLEM_BYTES = 1024 };

// What a check learns besides the problem.
typedef struct {
    SgbRegion regions[SGB_MOST_REGIONS];
    bool written[SGB_MOST_REGIONS];
    int count;
    int tier, dtype; // for the guarantee
} SgbOutline;

// Check a region and list it. An operation whose written regions are all empty does nothing.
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

typedef struct {
    const char *name;
    SgbFamilyIndex family;
    // Turns the caller's descriptor into a problem of at most SGB_MOST_PROBLEM_BYTES.
    int32_t (*check)(const void *descriptor, void *problem, SgbOutline *outline);
    int32_t (*on_cpu)(const SgbCpu *cpu, const void *problem);
    void (*plan)(SgbSink *sink, const void *problem);
    bool waits; // it reads host memory, so it ends before it returns and cannot be captured
} SgbOperation;

int32_t sgb_operation_run(const SgbOperation *operation, const SgbEngine *engine, const void *descriptor,
                          const SgbLaunch *launch);
int32_t sgb_operation_plan(const SgbOperation *operation, const SgbEngine *engine, const void *descriptor,
                           SgbPlan **plan);

// Defines sgb_NAME and sgb_NAME_plan. The rest of the arguments fill in the SgbOperation.
#define SGB_OPERATION(name, Descriptor, ...)                                                                 \
    static const SgbOperation name##_operation = {#name, __VA_ARGS__};                                       \
    int32_t sgb_##name(const SgbEngine *engine, const Descriptor *descriptor, const SgbLaunch *launch) {     \
        return sgb_operation_run(&name##_operation, engine, descriptor, launch);                             \
    }                                                                                                        \
    int32_t sgb_##name##_plan(const SgbEngine *engine, const Descriptor *descriptor, SgbPlan **plan) {       \
        return sgb_operation_plan(&name##_operation, engine, descriptor, plan);                              \
    }                                                                                                        \
    _Static_assert(offsetof(Descriptor, size) == 0, "a descriptor starts with its size")

// Copies a caller's descriptor into `to`. `last` is the last field that its first release had.
#define SGB_READ_DESCRIPTOR(to, given, Descriptor, last)                                                     \
    SGB_TRY(                                                                                                 \
        sgb_read_struct(&(to), sizeof(Descriptor), given, SGB_SIZE_THROUGH(Descriptor, last), #Descriptor))

#endif
