// What the files of the op share.
#ifndef SGB_OPS_WIDE_WIDE_H
#define SGB_OPS_WIDE_WIDE_H

#include "runtime/operation.h"
#include "wide/args.h"

enum { SGB_WIDE_MAP_SLOT, SGB_WIDE_FOLD_SLOT, SGB_WIDE_COMPLEX_SLOT, SGB_WIDE_SLOTS };

typedef struct {
    const char *name;
    int operands;
} SgbWideFunction;
extern const SgbWideFunction sgb_wide_functions[];

int32_t sgb_check_map(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_map(const SgbCpu *cpu, const void *problem);
void sgb_emit_map(SgbSink *sink, const void *problem, const void *choice);

int32_t sgb_check_complex(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_complex(const SgbCpu *cpu, const void *problem);
void sgb_emit_complex(SgbSink *sink, const void *problem, const void *choice);

int32_t sgb_check_wide_fold(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_wide_fold(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_wide_fold(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_wide_fold(SgbSink *sink, const void *problem, const void *choice);

#endif
