// The CPU engine's attention. They take an SgbAttentionProblem.
#ifndef SGB_CPU_ATTENTION_H
#define SGB_CPU_ATTENTION_H

#include "cpu/cpu.h"
#include "ops/attention/attention.h"

int32_t sgb_cpu_attention(const SgbCpu *cpu, const void *problem);
int32_t sgb_cpu_attention_backward(const SgbCpu *cpu, const void *problem);

#endif
