// The CPU engine's quantised operations. They take an SgbCoding or an SgbQuantizedProblem.
#ifndef SGB_CPU_QUANTIZED_H
#define SGB_CPU_QUANTIZED_H

#include "cpu/cpu.h"
#include "ops/quantized/quantized.h"

int32_t sgb_cpu_quantize(const SgbCpu *cpu, const void *coding);
int32_t sgb_cpu_dequantize(const SgbCpu *cpu, const void *coding);
int32_t sgb_cpu_quantized_gemm(const SgbCpu *cpu, const void *problem);

#endif
