// The gate's CPU routine, on which other operations build too.
#ifndef SGB_OPS_GATED_GATED_H
#define SGB_OPS_GATED_GATED_H

#include "cpu/cpu.h"
#include "gated/args.h"

// It takes an SgbGatedArgs.
int32_t sgb_cpu_gated(const SgbCpu *cpu, const void *problem);

#endif
