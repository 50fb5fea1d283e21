// The planner of dense GEMMs: pure functions of the problem and the device.
// A choice changes only speed, since every variant of a tier gives the same bits.
#ifndef SGB_OPS_DENSE_PLAN_H
#define SGB_OPS_DENSE_PLAN_H

#include "ops/dense/kernels.h"
#include "ops/dense/layout.h"
#include "runtime/operation.h"

typedef struct {
    const SgbVariant *variant; // NULL if there is nothing to multiply, or the matrices are tiny
    bool split_k;              // segments run at once, into the workspace, and are then added in order
    bool copies_a, copies_b;   // the operand is first copied to aligned rows in the workspace
    int64_t workspace_bytes;
    uint64_t workspace_at;
    double cycles; // by the cost model
} SgbGemmChoice;
SGB_CHOICE(SgbGemmChoice);

// They take an SgbGemmProblem and an SgbGemmChoice, which is the cheapest way that the workspace allows.
int32_t sgb_dense_choose(SgbPlanner *planner, const void *problem, void *choice);
void sgb_dense_emit(SgbSink *sink, const void *problem, const void *choice);

// The cycles that the cost model gives a variant with any workspace; 0 if it cannot run the problem.
double sgb_dense_estimate(const SgbDevice *device, const SgbGemmProblem *problem, const SgbVariant *variant);

#endif
