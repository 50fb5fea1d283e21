// The CPU engine's 1-bit operations. They take an SgbCoding or an SgbBinaryProblem.
#ifndef SGB_CPU_BINARY_H
#define SGB_CPU_BINARY_H

#include "cpu/cpu.h"
#include "ops/binary/binary.h"

int32_t sgb_cpu_pack_signs(const SgbCpu *cpu, const void *coding);
int32_t sgb_cpu_binary_gemm(const SgbCpu *cpu, const void *problem);

#endif
