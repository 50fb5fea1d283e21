#include "base/parallel.h"
#include "cpu/cpu.h"

// Less work than this does not repay starting a thread or taking a turn.
enum { TERMS_PER_THREAD = 1 << 17, TERMS_PER_TURN = 1 << 12 };

typedef struct {
    SgbCpuTask *run;
    const void *problem;
    int64_t tasks, per_turn;
} Turns;

static void take_turn(void *context, int64_t turn, int worker) {
    (void)worker;
    const Turns *turns = context;
    const int64_t end = sgb_min((turn + 1) * turns->per_turn, turns->tasks);
    for (int64_t task = turn * turns->per_turn; task < end; task++)
        turns->run(turns->problem, task);
}

void sgb_cpu_for(const SgbCpu *cpu, int64_t tasks, int64_t terms, SgbCpuTask *run, const void *problem) {
    Turns turns = {run, problem, tasks, sgb_ceil_div(TERMS_PER_TURN, sgb_max(terms, 1))};
    const int threads = (int)sgb_min(cpu->threads, 1 + sgb_times(tasks, terms) / TERMS_PER_THREAD);
    sgb_parallel_for(sgb_ceil_div(tasks, turns.per_turn), threads, take_turn, &turns);
}
