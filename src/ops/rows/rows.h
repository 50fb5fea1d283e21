// What the files of the rows op share. A problem has passed validation, and both the planner and the CPU take
// it.
#ifndef SGB_OPS_ROWS_ROWS_H
#define SGB_OPS_ROWS_ROWS_H

#include "rows/formulas.h"
#include "runtime/operation.h"

// The operation itself, and the sums that give a norm's parameter gradients. None of them is empty.
typedef struct {
    SgbRowArgs parts[3];
    int count;
    bool on_tree, squared; // the first for contract 2, unless there is nothing to sum
} SgbRowProblem;

// What takes a row or an output. Contract 1 has a warp, a block, or threads that go down its column.
typedef enum {
    SGB_BY_WARP,
    SGB_BY_BLOCK,
    SGB_BY_COLUMN,
    SGB_BY_TEAMS,
    SGB_BY_FOLDS,
    SGB_ROW_VARIANTS
} SgbRowVariant;
extern const char *const sgb_row_variants[SGB_ROW_VARIANTS + 1];

enum { SGB_FIRST_TREE_SLOT = 2 * 3 * SGB_WEIGHT_GRADIENT + 1, SGB_ROW_SLOTS = SGB_FIRST_TREE_SLOT + 76 };

extern const SgbKernelTable sgb_rows_kernels;

int32_t sgb_cpu_rows(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_rows(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_rows(SgbSink *sink, const void *problem, const void *choice);

bool sgb_describe_tree(int slot, SgbKernelSpec *spec);
void sgb_cpu_tree(const SgbCpu *cpu, const SgbRowProblem *p);
int32_t sgb_choose_tree(SgbPlanner *planner, const SgbRowProblem *p, void *choice);
void sgb_emit_tree(SgbSink *sink, const SgbRowProblem *p, const void *choice);

// Folds SGB_ROW_LANES sums by halves.
float sgb_fold_lanes(float *lanes);

#endif
