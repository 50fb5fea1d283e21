// The delta op on a CPU. Each thread is a team of one, whose products are the dense op's vectorised chains.
#include <stdatomic.h>
#include <stdlib.h>

#include "base/interrupt.h"
#include "cpu/runs.h"
#include "delta/backward.h"
#include "ops/delta/delta.h"
#include "ops/dense/cpu.h"

typedef struct {
    SgbDeltaArgs args;
    SgbCpu cpu; // with one thread
    atomic_bool *out_of_memory;
} Job;

static SgbView view_of(SgbOperand operand) {
    return (SgbView){(uintptr_t)operand.at, 4 * operand.row, 4 * operand.column, 0, SGB_F32};
}

// NOLINTNEXTLINE(readability-non-const-parameter): the GEMM writes to it
SGB_SHARED_STEP void sgb_multiply(SgbTeam team, float *out, int pitch, SgbOperand a, SgbOperand b, int m,
                                  int n, int k, int start) {
    const Job *job = team.host;
    const SgbView chains = sgb_row_major((uintptr_t)out, SGB_F32, pitch);
    const SgbGemmProblem gemm = {chains,
                                 view_of(a),
                                 view_of(b),
                                 start == SGB_CONTINUED ? chains : (SgbView){0},
                                 .batch = 1,
                                 .m = m,
                                 .n = n,
                                 .k = k,
                                 .segment = k,
                                 .alpha = 1,
                                 .tier = team.args->on_tensor_cores ? SGB_TIER_TENSOR : SGB_TIER_SCALAR,
                                 .continues = start == SGB_CONTINUED,
                                 .widened_from = team.args->type};
    if (sgb_cpu_gemm(&job->cpu, &gemm) == SGB_ERR_NO_MEMORY)
        *job->out_of_memory = true;
}

static void run_task(const void *problem, int64_t task) {
    const Job *job = problem;
    const SgbTeam team = {&job->args, malloc((size_t)sgb_room_floats(&job->args) * sizeof(float)),
                          (void *)job};
    if (team.room)
        sgb_run_delta_task(team, job->args.phase, task);
    else
        *job->out_of_memory = true;
    free(team.room);
}

SGB_FUSED_TASK(run_task)

static void sum_heads(const void *problem, int64_t task) {
    const SgbDeltaArgs *args = problem;
    const SgbView shares = sgb_partials(args, (int)(task % 2));
    const int size = sgb_type_size(args->type);
    float sums[SGB_MOST_ATOMS * SGB_SIDE] = {0}, terms[SGB_MOST_ATOMS * SGB_SIDE];
    for (int member = 0; member < args->group; member++) {
        sgb_load_run(args->type, sgb_address(&shares, 0, 0, task / 2 * args->group + member), size,
                     args->key_dim, terms);
        for (int i = 0; i < args->key_dim; i++)
            sums[i] += terms[i];
    }
    sgb_store_run(args->type, (task % 2 ? args->dk : args->dq) + (uint64_t)(task / 2 * shares.column), size,
                  args->key_dim, sums);
}

int32_t sgb_cpu_delta(const SgbCpu *cpu, const void *problem) {
    atomic_bool out_of_memory = false;
    Job job = {*(const SgbDeltaArgs *)problem, {cpu->arithmetic, cpu->path, 1}, &out_of_memory};
    SgbDeltaArgs *args = &job.args;
    SgbPlanner planner = {0};
    SGB_TRY(sgb_check_spans(&args->sequences));
    sgb_lay_out_delta(&planner, args);
    void *workspace = sgb_allocate((size_t)planner.reserved, 1);
    if (!workspace)
        return SGB_ERR_NO_MEMORY;
    sgb_move_delta(args, (uintptr_t)workspace);
    const int64_t terms =
        (int64_t)args->sequences.tokens * args->heads * args->key_dim * (args->value_dim + SGB_SIDE);
    for (args->phase = 0; args->phase < SGB_SUMMING && !out_of_memory && !sgb_interrupted(); args->phase++)
        if (sgb_delta_has_phase(args, args->phase))
            sgb_cpu_for(cpu, sgb_count_delta_tasks(args), terms / sgb_count_delta_tasks(args) + SGB_SQUARE,
                        run_task_for(cpu), &job);
    if (sgb_delta_has_phase(args, SGB_SUMMING) && !out_of_memory)
        sgb_cpu_for(cpu, 2 * (int64_t)args->sequences.tokens * (args->heads / args->group),
                    (int64_t)args->group * args->key_dim, sum_heads, args);
    free(workspace);
    return out_of_memory ? sgb_fail(SGB_ERR_NO_MEMORY, "%s", "out of host memory for the delta op's chunks")
                         : SGB_OK;
}
