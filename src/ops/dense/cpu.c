// Cuts the output into blocks and gives them to threads.
#include "ops/dense/cpu.h"
#include <stdlib.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/parallel.h"
#include "ops/dense/cpu_panels.h"

enum {
    SMALLEST_BLOCK = 32,       // also the widest tile of any vectorised routine
    TERMS_PER_THREAD = 1 << 21 // less work than this does not repay starting a thread
};

typedef struct {
    SgbPanel a, b;
    SgbChains chains;
    float totals[SGB_BLOCK][SGB_BLOCK];
} Room;

typedef struct {
    const SgbGemmProblem *problem;
    SgbTensorModel model;
    const SgbPanelRoutines *routines;
    int64_t block_rows, block_columns;
    Room *rooms; // one for each thread
} Job;

typedef struct {
    SgbElement corner;
    int rows, columns;
} Block;

static const SgbPanelRoutines *const ROUTINES[] = {
#ifdef __x86_64__
    [SGB_CPU_AVX512] = &sgb_panels_avx512,
    [SGB_CPU_AVX2] = &sgb_panels_avx2,
#endif
    [SGB_CPU_BASELINE] = &sgb_panels_baseline};

static SgbElement element(const Block *block, int row, int column) {
    return (SgbElement){block->corner.matrix, block->corner.row + row, block->corner.column + column};
}

static void run_chains(const Job *job, Room *room, const Block *block, int64_t first) {
    const SgbGemmProblem *p = job->problem;
    const SgbElement at = block->corner;
    const int64_t end = first + sgb_min(p->segment, p->k - first);
    for (int row = 0; row < sgb_round_up(block->rows, 4); row++)
        memset(room->chains[row], 0, (size_t)sgb_round_up(block->columns, SMALLEST_BLOCK) * sizeof(float));
    for (int row = 0; p->continues && row < block->rows; row++)
        for (int column = 0; column < block->columns; column++)
            room->chains[row][column] = sgb_chain_start(p, element(block, row, column));
    for (int64_t term = first; term < end && !sgb_interrupted(); term += SGB_PANEL_TERMS) {
        const int terms = (int)sgb_min(SGB_PANEL_TERMS, end - term);
        const SgbPanelSource a = {p->a_layout == SGB_ONES ? 0 : sgb_address(&p->a, at.matrix, at.row, term),
                                  p->a.row,
                                  p->a.column,
                                  p->a.type,
                                  block->rows,
                                  terms};
        const SgbPanelSource b = {sgb_address(&p->b, at.matrix, term, at.column),
                                  p->b.column,
                                  p->b.row,
                                  p->b.type,
                                  block->columns,
                                  terms};
        job->routines->pack(&room->a, &a);
        job->routines->pack(&room->b, &b);
        room->a.type = room->b.type = sgb_operand_type(p);
        if (p->tier == SGB_TIER_SCALAR)
            job->routines->scalar(room->chains, &room->a, &room->b);
        else
            job->routines->tensor(room->chains, &room->a, &room->b, &job->model);
    }
}

static void run_vectorised(const Job *job, Room *room, const Block *block) {
    const SgbGemmProblem *p = job->problem;
    for (int row = 0; row < block->rows; row++)
        for (int column = 0; column < block->columns; column++)
            room->totals[row][column] = sgb_start_value(p, element(block, row, column));
    for (int64_t first = 0; first < p->k; first += p->segment) {
        run_chains(job, room, block, first);
        if (sgb_interrupted())
            return;
        for (int row = 0; row < block->rows; row++)
            for (int column = 0; column < block->columns; column++)
                room->totals[row][column] =
                    sgb_add_segment(p->alpha, room->chains[row][column], room->totals[row][column]);
    }
    for (int row = 0; row < block->rows; row++)
        for (int column = 0; column < block->columns; column++) {
            const SgbElement at = element(block, row, column);
            sgb_store(p->out.type, sgb_address(&p->out, at.matrix, at.row, at.column),
                      room->totals[row][column]);
        }
}

static void run_block(void *context, int64_t task, int worker) {
    const Job *job = context;
    const SgbGemmProblem *p = job->problem;
    const int64_t down = sgb_ceil_div(p->m, job->block_rows), across = sgb_ceil_div(p->n, job->block_columns);
    const SgbElement corner = {task / across / down, task / across % down * job->block_rows,
                               task % across * job->block_columns};
    const Block block = {corner, (int)sgb_min(job->block_rows, p->m - corner.row),
                         (int)sgb_min(job->block_columns, p->n - corner.column)};
    if (job->routines) {
        run_vectorised(job, &job->rooms[worker], &block);
        return;
    }
    for (int row = 0; row < block.rows; row++)
        for (int column = 0; column < block.columns; column++)
            sgb_plain_element(p, &job->model, element(&block, row, column));
}

static int64_t count_blocks(const Job *job) {
    const SgbGemmProblem *p = job->problem;
    return p->batch * sgb_ceil_div(p->m, job->block_rows) * sgb_ceil_div(p->n, job->block_columns);
}

int32_t sgb_cpu_gemm(const SgbCpu *cpu, const void *gemm) {
    const SgbGemmProblem *problem = gemm;
    if (sgb_writes_nothing(problem))
        return SGB_OK;
    const int64_t terms = sgb_times(problem->batch * problem->m * problem->n, sgb_max(problem->k, 16));
    const int threads = (int)sgb_min(cpu->threads, sgb_ceil_div(terms, TERMS_PER_THREAD));
    Job job = {problem, sgb_tensor_model(cpu->arithmetic), ROUTINES[cpu->path->level], SGB_BLOCK, SGB_BLOCK,
               NULL};
    while (count_blocks(&job) < threads && job.block_rows > SMALLEST_BLOCK)
        *(job.block_columns < job.block_rows ? &job.block_rows : &job.block_columns) /= 2;

    const size_t bytes = (size_t)threads * sizeof *job.rooms;
    job.rooms = malloc(bytes);
    if (!job.rooms)
        return sgb_fail(SGB_ERR_NO_MEMORY, "out of host memory for %zu bytes of panels", bytes);
    sgb_parallel_for(count_blocks(&job), threads, run_block, &job);
    free(job.rooms);
    return sgb_interrupt_status();
}
