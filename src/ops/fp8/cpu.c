// The FP8 product on the CPU: it cuts the results into tiles, and adds up each one's blocks.
#include <stdlib.h>

#include "base/interrupt.h"
#include "base/parallel.h"
#include "ops/fp8/cpu_chains.h"
#include "ops/fp8/fp8.h"

enum { ROWS = SGB_FP8_TILE_ROWS, COLUMNS = SGB_FP8_TILE_COLUMNS, TERMS_PER_THREAD = 1 << 19 };

typedef struct {
    SgbFp8Panels panels;
    float totals[ROWS][COLUMNS];
} Room;

// The tiles of one group.
typedef struct {
    const SgbCpu *cpu;
    SgbFp8GemmArgs gemm;
    int32_t group, start, end;
    float values[256];
    Room *rooms; // one for each thread
    atomic_bool failed;
} Job;

typedef struct {
    const Job *job;
    Room *room;
    int64_t matrix;
    int32_t row, column, rows, columns;
} Tile;

static void add_block(const void *given, int64_t block) {
    const Tile *t = given;
    const SgbFp8GemmArgs *gemm = &t->job->gemm;
    const float weight_scale =
        gemm->layer.format == SGB_BY_BLOCK
            ? sgb_load(SGB_TYPE_F32, sgb_weight_scale(&gemm->layer, t->matrix, t->column, (int32_t)block))
            : 1.0F;
    for (int row = 0; row < t->rows; row++) {
        const float scale = sgb_load(SGB_TYPE_F32, sgb_activation_scale(&gemm->a, t->row + row, block));
        for (int j = 0; j < t->columns; j++)
            t->room->totals[row][j] =
                sgb_add_block(t->room->panels.chains[row][j], scale, weight_scale, t->room->totals[row][j]);
    }
}

SGB_FUSED_TASK(add_block)

static void store(const Tile *t, int64_t first) {
    const SgbFp8GemmArgs *gemm = &t->job->gemm;
    for (int j = 0; j < t->columns; j++) {
        const float scale = sgb_column_scale(&gemm->layer, t->matrix, t->column + j),
                    bias = sgb_column_bias(&gemm->layer, t->matrix, t->column + j);
        for (int row = 0; row < t->rows; row++)
            t->room->totals[row][j] = sgb_fp8_result(t->room->totals[row][j], scale, bias);
    }
    for (int row = 0; row < t->rows; row++)
        sgb_store_run(gemm->out.type, sgb_address(&gemm->out, 0, t->row + row, first + t->column),
                      gemm->out.column, t->columns, t->room->totals[row]);
}

static void run_tile(void *context, int64_t task, int worker) {
    Job *job = context;
    const SgbFp8GemmArgs *gemm = &job->gemm;
    const int64_t n = gemm->layer.n, k = gemm->a.k, across = sgb_ceil_div(n, COLUMNS),
                  part = task / across % gemm->parts;
    const int32_t row = (int32_t)(job->start + task / across / gemm->parts * ROWS),
                  column = (int32_t)(task % across * COLUMNS);
    const Tile t = {job,
                    &job->rooms[worker],
                    (int64_t)job->group * gemm->parts + part,
                    row,
                    column,
                    (int32_t)sgb_min(job->end - row, ROWS),
                    (int32_t)sgb_min(n - column, COLUMNS)};
    memset(t.room->totals, 0, sizeof t.room->totals[0] * (size_t)t.rows);
    for (int64_t term = 0; term < k; term += SGB_FP8_BLOCK) {
        const SgbFp8Block block = {
            sgb_pointer(sgb_activation_code(&gemm->a, row, term)),
            sgb_pointer(gemm->weights + (uint64_t)((t.matrix * n + column) * k + term)),
            sgb_code_pitch(gemm->a.k),
            k,
            t.rows,
            t.columns,
            (int)sgb_min(k - term, SGB_FP8_BLOCK),
            job->values,
            &t.room->panels};
        if (sgb_interrupted() || sgb_cpu_fp8_chains(job->cpu, &block) != SGB_OK) {
            job->failed = true;
            return;
        }
        add_block_for(job->cpu)(&t, term / SGB_FP8_BLOCK);
    }
    store(&t, part * n);
}

static int32_t multiply(const SgbCpu *cpu, const SgbFp8GemmArgs *gemm) {
    const int64_t columns = (int64_t)gemm->parts * gemm->layer.n,
                  across = gemm->parts * sgb_ceil_div(gemm->layer.n, COLUMNS);
    const int64_t terms =
        sgb_times(sgb_times(gemm->a.rows + 16L, columns), gemm->a.k); // decoding costs as much as some rows
    const int threads = (int)sgb_min(cpu->threads, 1 + terms / TERMS_PER_THREAD);
    Job job = {cpu, *gemm, .rooms = malloc(sizeof(Room) * (size_t)threads)};
    for (uint32_t code = 0; code < 256; code++)
        job.values[code] = sgb_decode(SGB_CODE_E4M3, code);
    for (; job.rooms && !job.failed && job.group < sgb_max(gemm->groups.count, 1);
         job.group++, job.start = job.end) {
        job.end = sgb_group_end(&gemm->groups, job.group, job.start, gemm->a.rows);
        sgb_parallel_for(sgb_ceil_div(job.end - job.start, ROWS) * across, threads, run_tile, &job);
    }
    for (int64_t row = job.end; row < gemm->a.rows; row++)
        memset(sgb_pointer(sgb_address(&gemm->out, 0, row, 0)), 0, (size_t)(columns * gemm->out.column));
    const bool failed = !job.rooms || job.failed;
    free(job.rooms);
    SGB_TRY(sgb_interrupt_status());
    return failed ? sgb_fail(SGB_ERR_NO_MEMORY, "%s", "out of host memory for the FP8 product's panels")
                  : SGB_OK;
}

int32_t sgb_cpu_fp8_product(const SgbCpu *cpu, const void *problem) {
    SgbFp8Problem p = *(const SgbFp8Problem *)problem;
    void *room = NULL;
    int32_t status = SGB_OK;
    if (p.input.from.x) {
        if (!(room = sgb_allocate((size_t)sgb_activation_bytes(&p.input.to), 1)))
            return SGB_ERR_NO_MEMORY;
        sgb_place_activations(&p.input.to, (uintptr_t)room);
        status = sgb_cpu_fp8_encode(cpu, &p.input);
    }
    p.gemm.a = p.input.to;
    if (status == SGB_OK)
        status = multiply(cpu, &p.gemm);
    free(room);
    return status;
}
