// The planner of dense GEMMs: pure functions of the problem and the device.
// A choice changes only speed, since every variant of a tier gives the same bits.
#ifndef SGB_PLAN_DENSE_H
#define SGB_PLAN_DENSE_H

#include "ops/dense/kernels.h"
#include "ops/dense/problem.h"

// `name` is a kernel family or a variant that the device has. NULL and "" force nothing.
int32_t sgb_dense_force(const SgbDevice *device, const char *name, SgbForce *force);

typedef struct {
    const SgbVariant *variant; // NULL if there is nothing to multiply
    bool split_k;              // segments run at once, into the workspace, and are then added in order
    bool copies_a, copies_b;   // the operand is first copied to aligned rows in the workspace
    uint64_t workspace_bytes;
    double cycles; // by the cost model
} SgbChoice;

// Rewrites a problem, keeping its results, into one of the layouts that have kernels.
// The other functions here take only such problems.
void sgb_dense_normalise(SgbGemmProblem *problem);

SgbLayouts sgb_dense_layouts(const SgbGemmProblem *problem);

// The cheapest way that needs no more than `workspace_bytes`.
int32_t sgb_dense_choose(const SgbDevice *device, const SgbGemmProblem *problem, SgbForce force,
                         uint64_t workspace_bytes, SgbChoice *choice);

// The cycles that the cost model gives a variant with any workspace; 0 if it cannot run the problem.
double sgb_dense_estimate(const SgbDevice *device, const SgbGemmProblem *problem, const SgbVariant *variant);

// Whether a choice that was made for the first problem suits the second, which differs only in addresses.
bool sgb_dense_same_needs(const SgbGemmProblem *first, const SgbGemmProblem *second);

// The most matrices of the batch that one list of steps can take.
int64_t sgb_dense_batch_limit(const SgbGemmProblem *problem, const SgbChoice *choice);

SgbGemmProblem sgb_part_of_batch(const SgbGemmProblem *whole, int64_t first, int64_t count);

void sgb_dense_steps(const SgbDevice *device, const SgbGemmProblem *problem, const SgbChoice *choice,
                     uint64_t workspace, SgbSteps *steps);

// Emits a choice whose workspace the sink has to spare.
void sgb_dense_emit(SgbSink *sink, const SgbGemmProblem *problem, const SgbChoice *choice);

#endif
