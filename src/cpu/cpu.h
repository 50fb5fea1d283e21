// The CPU engine's products and threads.
#ifndef SGB_CPU_CPU_H
#define SGB_CPU_CPU_H

#include "base/problem.h"

typedef struct SgbPanelRoutines SgbPanelRoutines;

// Plain loops, or vectorised routines for one instruction set. All give the same bits.
typedef struct {
    const char *name;
    const SgbPanelRoutines *routines; // NULL for the plain loops
} SgbCpuPath;

// The paths that this CPU can run, fastest first; NULL past the last.
const SgbCpuPath *sgb_cpu_path(int index);

// `arithmetic` is the tensor-core family, which the scalar tier ignores. The caller's rounding mode
// and flush-to-zero settings have no effect, and are left as they are.
int32_t sgb_cpu_product(const SgbProblem *problem, int arithmetic, const SgbCpuPath *path, int threads);

// A CPU engine, as the routines of the other operations see it. They run in the default floating-point mode.
typedef struct {
    int arithmetic;
    const SgbCpuPath *path;
    int threads;
} SgbCpu;

typedef void SgbCpuTask(const void *problem, int64_t task);

// Runs tasks of about `terms` simple steps each, on as many threads as that repays.
void sgb_cpu_for(const SgbCpu *cpu, int64_t tasks, int64_t terms, SgbCpuTask *run, const void *problem);

#endif
