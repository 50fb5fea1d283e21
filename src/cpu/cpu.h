// The CPU engine's products and threads.
#ifndef SGB_CPU_CPU_H
#define SGB_CPU_CPU_H

#include "ops/dense/problem.h"

typedef struct SgbPanelRoutines SgbPanelRoutines;

// Plain loops, or vectorised routines for one instruction set. All give the same bits.
typedef struct {
    const char *name;
    const SgbPanelRoutines *routines; // NULL for the plain loops
    bool fuses;                       // it needs AVX2 and FMA
} SgbCpuPath;

// The paths that this CPU can run, fastest first; NULL past the last.
const SgbCpuPath *sgb_cpu_path(int index);

// `arithmetic` is the arithmetic, which the scalar tier ignores. The caller's rounding mode
// and flush-to-zero settings have no effect, and are left as they are.
int32_t sgb_cpu_gemm(const SgbGemmProblem *problem, int arithmetic, const SgbCpuPath *path, int threads);

// A CPU engine, as the routines of the other operations see it. They run in the default floating-point mode.
typedef struct {
    int arithmetic;
    const SgbCpuPath *path;
    int threads;
} SgbCpu;

typedef void SgbCpuTask(const void *problem, int64_t task);

// Defines `task`_for(cpu), which gives a copy of the task that is compiled for fused multiply-adds in
// hardware if the engine's path has them. The bits are the same.
#ifdef __x86_64__
#define SGB_FUSED_TASK(task)                                                                                 \
    __attribute__((flatten, target("avx2,fma"))) static void task##_fused(const void *problem,               \
                                                                          int64_t index) {                   \
        task(problem, index);                                                                                \
    }                                                                                                        \
    static SgbCpuTask *task##_for(const SgbCpu *cpu) {                                                       \
        return cpu->path->fuses ? task##_fused : (task);                                                     \
    }
#else
#define SGB_FUSED_TASK(task)                                                                                 \
    static SgbCpuTask *task##_for(const SgbCpu *cpu) {                                                       \
        (void)cpu;                                                                                           \
        return (task);                                                                                       \
    }
#endif

// Runs tasks of about `terms` simple steps each, on as many threads as that repays.
void sgb_cpu_for(const SgbCpu *cpu, int64_t tasks, int64_t terms, SgbCpuTask *run, const void *problem);

#endif
