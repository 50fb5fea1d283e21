// What the files of the op share.
#ifndef SGB_OPS_GATHER_GATHER_H
#define SGB_OPS_GATHER_GATHER_H

#include "runtime/operation.h"
#include "sgemm_bi/gather.h"

enum {
    SGB_GATHER_SUM_SLOT,
    SGB_LONG_SUMS_SLOT,
    SGB_BAGS_SLOT,
    SGB_GRID_SLOT,
    SGB_GRID_BACKWARD_SLOT,
    SGB_GATHER_SLOTS
};

int32_t sgb_check_gather(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_gather(const SgbCpu *cpu, const void *problem);
void sgb_emit_gather(SgbSink *sink, const void *problem, const void *choice);

int32_t sgb_check_bags(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_bags(const SgbCpu *cpu, const void *problem);
void sgb_emit_bags(SgbSink *sink, const void *problem, const void *choice);

int32_t sgb_check_grid(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_check_grid_backward(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_grid(const SgbCpu *cpu, const void *problem);
void sgb_emit_grid(SgbSink *sink, const void *problem, const void *choice);

#endif
