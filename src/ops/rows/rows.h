// What the files of the rows op share. A problem has passed validation, and both the planner and the CPU take
// it.
#ifndef SGB_OPS_ROWS_ROWS_H
#define SGB_OPS_ROWS_ROWS_H

#include "rows/formulas.h"
#include "runtime/operation.h"

// The operation itself, and the sums that give a norm's parameter gradients. None of them is empty.
typedef struct {
    SgbRowArgs parts[3];
    int count;
    bool squared;
} SgbRowProblem;

// A backward pass, with a norm's parameter gradients. Any of the three results may be absent.
SgbRowProblem sgb_row_gradients(SgbRowArgs args, uint64_t dweight, uint64_t dbias);

extern const SgbKernelTable sgb_rows_kernels;

int32_t sgb_cpu_rows(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_rows(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_rows(SgbSink *sink, const void *problem, const void *choice);

#endif
