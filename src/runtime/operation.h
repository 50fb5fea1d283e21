// An operation is one call of the C interface: a check, a CPU routine and a planner. All run the same way.
#ifndef SGB_RUNTIME_OPERATION_H
#define SGB_RUNTIME_OPERATION_H

#include "base/error.h"
#include "cpu/cpu.h"
#include "runtime/checks.h"
#include "runtime/outline.h"
#include "runtime/planner.h"
#include "runtime/steps.h"
#include "sgemm_bi/plan.h"

enum { SGB_MOST_DESCRIPTOR_BYTES = 768, SGB_MOST_PROBLEM_BYTES = 1024, SGB_MOST_CHOICE_BYTES = 256 };

// A public struct that starts with its size.
typedef struct {
    const char *name;
    size_t size, first_size; // now, and in its first release
    size_t force_at;         // the offset of its `force`, or 0
    const void *addresses;   // one of them in which just the addresses are not 0
} SgbDescriptor;

// `last` is the last field of its first release. The rest of the arguments initialise its addresses.
#define SGB_DESCRIPTOR(Type, last, force_at, ...)                                                            \
    _Static_assert(offsetof(Type, size) == 0 && sizeof(Type) <= SGB_MOST_DESCRIPTOR_BYTES,                   \
                   "a plan holds it");                                                                       \
    static const SgbDescriptor Type##_descriptor = {#Type, sizeof(Type), SGB_SIZE_THROUGH(Type, last),       \
                                                    force_at, &(const Type){__VA_ARGS__}}

// A descriptor's 8-byte word at this offset.
static inline uint64_t sgb_word_at(const void *descriptor, size_t offset) {
    uint64_t word;
    memcpy(&word, (const char *)descriptor + offset, sizeof word);
    return word;
}

struct SgbOperation {
    const char *name;
    const SgbDescriptor *descriptor;
    size_t problem_bytes;
    uint32_t family;
    // Turns a whole descriptor into a problem, which starts as zeros. The rest see only problems that have
    // work.
    int32_t (*check)(const void *descriptor, void *problem, SgbOutline *outline);
    int32_t (*on_cpu)(const SgbCpu *cpu, const void *problem);
    // Picks kernels and reserves workspace; NULL if there is nothing to pick. A plan keeps the choice for
    // other addresses, so it may depend on an address only modulo 16, on whether it is 0, and on the number
    // of regions.
    int32_t (*choose)(SgbPlanner *planner, const void *problem, void *choice);
    void (*emit)(SgbSink *sink, const void *problem, const void *choice);
    bool waits;             // it reads host memory, so it ends before it returns and cannot be captured
    const char *cpu_kernel; // what its plans on a CPU are called, before the path; by default NAME_cpu alone
};

// Check each choice's type with it.
#define SGB_CHOICE(Type) _Static_assert(sizeof(Type) <= SGB_MOST_CHOICE_BYTES, "a plan holds it")

int32_t sgb_operation_run(const SgbOperation *operation, const SgbEngine *engine, const void *descriptor,
                          const SgbLaunch *launch);
int32_t sgb_operation_plan(const SgbOperation *operation, const SgbEngine *engine, const void *descriptor,
                           SgbPlan **plan);

// Defines NAME_operation, sgb_NAME and sgb_NAME_plan. The rest of the arguments go on from `family`.
#define SGB_OPERATION(name, Descriptor, Problem, ...)                                                        \
    static const SgbOperation name##_operation = {#name, &Descriptor##_descriptor, sizeof(Problem),          \
                                                  __VA_ARGS__};                                              \
    int32_t sgb_##name(const SgbEngine *engine, const Descriptor *descriptor, const SgbLaunch *launch) {     \
        return sgb_operation_run(&name##_operation, engine, descriptor, launch);                             \
    }                                                                                                        \
    int32_t sgb_##name##_plan(const SgbEngine *engine, const Descriptor *descriptor, SgbPlan **plan) {       \
        return sgb_operation_plan(&name##_operation, engine, descriptor, plan);                              \
    }                                                                                                        \
    _Static_assert(sizeof(Problem) <= SGB_MOST_PROBLEM_BYTES, "a plan holds it")

#endif
