// What the files of the fused row operations share.
#ifndef SGB_OPS_FUSED_ROWS_H
#define SGB_OPS_FUSED_ROWS_H

#include "fused_rows/args.h"
#include "ops/rows/rows.h"
#include "sgemm_bi/fused_rows.h"

extern const SgbKernelTable sgb_fused_rows_kernels;

int32_t sgb_cpu_fused_norm(const SgbCpu *cpu, const void *problem);
int32_t sgb_cpu_fused_norm_backward(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_fused_norm(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_fused_norm(SgbSink *sink, const void *problem, const void *choice);

int32_t sgb_cpu_mix(const SgbCpu *cpu, const void *problem);
void sgb_emit_mixing(SgbSink *sink, const void *problem, const void *choice);

#endif
