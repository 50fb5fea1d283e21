#include "base/parallel.h"
#include "cpu/cpu.h"

// Less work than this does not repay starting a thread or taking a chunk.
enum { TERMS_PER_THREAD = 1 << 17, TERMS_PER_CHUNK = 1 << 12 };

typedef struct {
    SgbCpuTask *run;
    const void *problem;
    int64_t tasks, per_chunk;
} Chunks;

static void run_chunk(void *context, int64_t chunk, int worker) {
    (void)worker;
    const Chunks *chunks = context;
    const int64_t end = sgb_min((chunk + 1) * chunks->per_chunk, chunks->tasks);
    for (int64_t task = chunk * chunks->per_chunk; task < end; task++)
        chunks->run(chunks->problem, task);
}

void sgb_cpu_for(const SgbCpu *cpu, int64_t tasks, int64_t terms, SgbCpuTask *run, const void *problem) {
    Chunks chunks = {run, problem, tasks, sgb_ceil_div(TERMS_PER_CHUNK, sgb_max(terms, 1))};
    const int threads = (int)sgb_min(cpu->threads, 1 + sgb_times(tasks, terms) / TERMS_PER_THREAD);
    sgb_parallel_for(sgb_ceil_div(tasks, chunks.per_chunk), threads, run_chunk, &chunks);
}
