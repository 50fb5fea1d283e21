// The planners of the 1-bit operations. They take an SgbCoding or an SgbBinaryProblem.
#ifndef SGB_PLAN_BINARY_H
#define SGB_PLAN_BINARY_H

#include "ops/binary/binary.h"
#include "runtime/steps.h"

extern const SgbFamily sgb_binary_family;

void sgb_plan_pack_signs(SgbSink *sink, const void *coding);
void sgb_plan_unpack_signs(SgbSink *sink, const void *coding);
void sgb_plan_binary_gemm(SgbSink *sink, const void *problem);

// The `force` of a problem, from a name that may be NULL.
int32_t sgb_binary_force(const char *name, int *force);

#endif
