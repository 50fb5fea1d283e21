// The CPU engine's GEMM, on which other operations build too.
#ifndef SGB_OPS_DENSE_CPU_H
#define SGB_OPS_DENSE_CPU_H

#include "cpu/cpu.h"
#include "ops/dense/problem.h"

// It takes an SgbGemmProblem.
int32_t sgb_cpu_gemm(const SgbCpu *cpu, const void *gemm);

#endif
