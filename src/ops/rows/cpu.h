// The CPU engine's row operations.
#ifndef SGB_CPU_ROWS_H
#define SGB_CPU_ROWS_H

#include "cpu/cpu.h"
#include "ops/rows/rows.h"

// It takes an SgbRowProblem.
int32_t sgb_cpu_rows(const SgbCpu *cpu, const void *problem);

// Folds SGB_ROW_LANES sums by halves.
float sgb_fold_lanes(float *lanes);

#endif
