// The CPU engine's grouped GEMM.
#ifndef SGB_CPU_GROUPED_H
#define SGB_CPU_GROUPED_H

#include "cpu/cpu.h"
#include "ops/grouped/grouped.h"

// It takes an SgbGroupedProblem.
int32_t sgb_cpu_grouped_gemm(const SgbCpu *cpu, const void *problem);

#endif
