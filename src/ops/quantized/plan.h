// The planners of the quantised operations. They take an SgbCoding or an SgbQuantizedProblem.
#ifndef SGB_PLAN_QUANTIZED_H
#define SGB_PLAN_QUANTIZED_H

#include "ops/quantized/quantized.h"
#include "runtime/steps.h"

extern const SgbFamily sgb_quantized_family;

void sgb_plan_quantize(SgbSink *sink, const void *coding);
void sgb_plan_quantize_from_host(SgbSink *sink, const void *coding);
void sgb_plan_dequantize(SgbSink *sink, const void *coding);
void sgb_plan_quantized_gemm(SgbSink *sink, const void *problem);

// For any family that has kernels_src/quantized/dequantize.cu in a slot.
void sgb_emit_dequantize(SgbSink *sink, uint32_t family, int slot, const SgbCoding *coding);

// The `force` of a problem, from a name that may be NULL.
int32_t sgb_quantized_force(const char *name, int *force);

#endif
