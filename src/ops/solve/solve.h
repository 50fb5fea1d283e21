// What the files of the op share. A call is cut into the same steps for a GPU and for the CPU.
#ifndef SGB_OPS_SOLVE_SOLVE_H
#define SGB_OPS_SOLVE_SOLVE_H

#include "runtime/operation.h"
#include "solve/args.h"

// `whole` is one step of that kind, as if it had no limit on its size.
typedef struct {
    SgbSolveArgs whole;
    int kind;
} SgbSolveProblem;

typedef void SgbSolveStep(void *runner, int kind, const SgbSolveArgs *args);

// Takes each step that has work, in order.
void sgb_solve_in_steps(const SgbSolveProblem *problem, SgbSolveStep *step, void *runner);

int32_t sgb_cpu_solve(const SgbCpu *cpu, const void *problem);
void sgb_emit_solve(SgbSink *sink, const void *problem, const void *choice);
extern const SgbKernelTable sgb_solve_kernels;

#endif
