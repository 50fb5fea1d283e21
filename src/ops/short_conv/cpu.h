// The short convolution on a CPU.
#ifndef SGB_OPS_SHORT_CONV_CPU_H
#define SGB_OPS_SHORT_CONV_CPU_H

#include "cpu/cpu.h"

// It takes an SgbShortConvArgs.
int32_t sgb_cpu_short_conv(const SgbCpu *cpu, const void *problem);

#endif
