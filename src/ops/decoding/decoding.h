// What the files of the op share.
#ifndef SGB_OPS_DECODING_DECODING_H
#define SGB_OPS_DECODING_DECODING_H

#include "decoding/append.h"
#include "decoding/project.h"
#include "runtime/operation.h"
#include "sgemm_bi/decoding.h"

// Appending has a slot for each type. Those of the projections' variants follow, with one for each 16-bit
// type.
enum { SGB_APPEND_SLOTS, SGB_NORM_SLOT = SGB_APPEND_SLOTS + 3, SGB_PROJECT_SLOTS };

extern const SgbKernelTable sgb_decoding_kernels;

// Lists its weight, and gives the norm of rows of this length and type.
int32_t sgb_check_norm(const char *name, const SgbNorm *norm, int64_t length, int type, SgbRowArgs *args,
                       SgbOutline *outline);

int32_t sgb_check_project(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_project(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_project(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_project(SgbSink *sink, const void *problem, const void *choice);

int32_t sgb_check_append(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_append(const SgbCpu *cpu, const void *problem);
void sgb_emit_append(SgbSink *sink, const void *problem, const void *choice);

#endif
