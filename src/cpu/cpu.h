// What the CPU routines share: instruction sets and threads.
#ifndef SGB_CPU_CPU_H
#define SGB_CPU_CPU_H

#include "base/views.h"

// From SGB_CPU_AVX2 on, multiply-adds are fused in hardware.
typedef enum { SGB_CPU_PLAIN, SGB_CPU_BASELINE, SGB_CPU_AVX2, SGB_CPU_AVX512 } SgbCpuLevel;

// Plain loops, or vectorised routines for one instruction set. All give the same bits.
typedef struct {
    const char *name;
    SgbCpuLevel level;
} SgbCpuPath;

// The paths that this CPU can run, fastest first; NULL past the last.
const SgbCpuPath *sgb_cpu_path(int index);

// The path with this name, if the CPU has it; the fastest for NULL and "".
int32_t sgb_find_cpu_path(const char *name, const SgbCpuPath **path);

// A CPU engine, as an operation's routine sees it. Routines run in the default floating-point mode.
typedef struct {
    int arithmetic; // of the tensor-core tier
    const SgbCpuPath *path;
    int threads;
    int fp8_arithmetic;
} SgbCpu;

typedef void SgbCpuTask(const void *problem, int64_t task);

// Defines `task`_for(cpu), which gives a copy of the task that is compiled for the vectors and the fused
// multiply-adds of the engine's path. The bits are the same.
#ifdef __x86_64__
#define SGB_TASK_COPY(task, name, features)                                                                  \
    __attribute__((flatten, target(features))) static void task##_##name(const void *problem,                \
                                                                         int64_t index) {                    \
        task(problem, index);                                                                                \
    }
#define SGB_FUSED_TASK(task)                                                                                 \
    SGB_TASK_COPY(task, avx2, "avx2,fma")                                                                    \
    SGB_TASK_COPY(task, avx512, "avx2,fma,avx512f,avx512bw,avx512vl,avx512dq")                               \
    static SgbCpuTask *task##_for(const SgbCpu *cpu) {                                                       \
        const int level = cpu->path->level;                                                                  \
        return level >= SGB_CPU_AVX512 ? task##_avx512 : level >= SGB_CPU_AVX2 ? task##_avx2 : (task);       \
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
