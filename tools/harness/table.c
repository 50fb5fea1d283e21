#include "harness/table.h"

#include <stdlib.h>

#include "runtime/plan.h"

#define ROWS_OF(op) op##_rows,

const Row *op_rows(int op) {
    static const Row *const ROWS[] = {SGB_OPS(ROWS_OF)};
    return ROWS[op];
}

Table table_open(int op, const SgbDevice *device, uint64_t seed) {
    Table table = {sgb_ops[op], op_rows(op), .seed = seed};
    must(sgb_list_kernels(table.op->family, device, &table.kernels, &table.kernel_count));
    int kept = 0;
    for (int i = 0; i < table.kernel_count; i++)
        if (table.kernels[i].info.specialized == device->specialized)
            table.kernels[kept++] = table.kernels[i];
    table.kernel_count = kept;
    table.reached = must_allocate((size_t)table.kernel_count, sizeof *table.reached);
    return table;
}

void table_close(Table *table) {
    free(table->kernels);
    free(table->reached);
}

int table_size(const Table *table, const Row *row) {
    int shapes = 0;
    while (row->shapes && row->shapes[shapes].k)
        shapes++;
    return row->count * (row->use == EACH_KERNEL ? table->kernel_count : row->use == TIMED ? shapes : 1);
}

const SgbKernelInfo *table_kernel(const Table *table, const Row *row, int i) {
    return row->use == EACH_KERNEL ? &table->kernels[i / row->count].info : NULL;
}

bool table_case(const Table *table, const Row *row, int i, Case *c) {
    uint64_t state = table->seed;
    state = random_bits(&state) ^
            ((uint64_t)table->op->family << 40 | (uint64_t)(row - table->rows) << 32 | (uint64_t)i);
    Draw draw = {row,
                 i % row->count,
                 random_bits(&state),
                 table->small,
                 table->producer,
                 table_kernel(table, row, i),
                 row->use == TIMED ? row->shapes[i / row->count] : (Shape){0}};
    *c = (Case){table->hollow};
    if ((draw.kernel && draw.kernel->role == SGB_KERNEL_SUPPORT) || !row->make(c, &draw))
        return false;
    if (draw.kernel || row->force)
        case_force(c, draw.kernel ? draw.kernel->variant : row->force);
    return true;
}

void table_reach(const Table *table, const SgbPlan *plan) {
    SgbRehearsal rehearsal;
    must(sgb_plan_rehearse(plan, &plan->choice, &rehearsal));
    for (const SgbKernelId *id = rehearsal.kernels; id < rehearsal.kernels + rehearsal.count; id++)
        for (int i = 0; i < table->kernel_count; i++)
            table->reached[i] |= id->family == table->op->family && id->slot == table->kernels[i].slot;
}
