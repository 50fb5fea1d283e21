// Times several ways of doing the same work, in turns, after checking each.
#ifndef SGB_TOOL_RACE_H
#define SGB_TOOL_RACE_H

#include "measure.h"
#include "workload.h"

enum { RACE_ROUNDS = 9 };

typedef struct Runner Runner;
struct Runner {
    const char *name;
    double *result;
    // Call i takes copy i % copies of the weights.
    void (*enqueue)(const Runner *runner, int64_t call, const SgbLaunch *launch);
    // Runs call 0 from a fresh start and checks it. NULL for work that sgb verify checks alone.
    bool (*is_right)(const Runner *runner, const SgbLaunch *launch);
    void (*release)(const Runner *runner); // may be NULL
    const void *work;
    void *own;
    int64_t copies;
    bool is_variant;

    CuHandle graph;
    int64_t calls;
    double times[RACE_ROUNDS], estimate;
};

// The first runner is the planner's choice.
typedef struct {
    const Bench *bench;
    const Case *of;
    Measurement *result;
    Runner runners[MOST_VARIANTS + MOST_EXTRAS + 3];
    int count;
    SgbLaunch launch; // with the largest workspace that a plan asks for
} Race;

// Enters `runner` with this plan as its `own`, which the race destroys. A `variant` makes it one of those.
void race_enter_plan(Race *race, Runner runner, SgbPlan *plan, const char *variant);

// Enters further work, whose time is reported under its name. Gives its place among the extras.
Timing *race_enter_extra(Race *race, Runner runner);

// Calls enter(race, work, variant) for each variant of the family that the engine has. A status of
// SGB_ERR_UNCOVERED skips it.
void race_enter_variants(Race *race, uint32_t family, int32_t (*enter)(Race *, const void *, const char *),
                         const void *work);

// Unless cuBLASLt is missing.
void race_enter_cublas(Race *race, const Workload *workload, bool unsplit);

void race_run(Race *race);

double median(double *values, int count);

#endif
