// What the files of the op share.
#ifndef SGB_OPS_DECODING_DECODING_H
#define SGB_OPS_DECODING_DECODING_H

#include "decoding/append.h"
#include "decoding/project.h"
#include "runtime/operation.h"
#include "sgemm_bi/decoding.h"

// Appending has a slot for each type. Those of the projections' variants follow, with one for each 16-bit
// type.
enum {
    SGB_APPEND_SLOTS,
    SGB_NORM_SLOT = SGB_APPEND_SLOTS + 3,
    SGB_ROUTE_SLOT,
    SGB_MIX_SLOT,
    SGB_PROJECT_SLOTS
};

extern const SgbKernelTable sgb_decoding_kernels;

// Lists its weight, and gives the norm of rows of this length and type.
int32_t sgb_check_norm(const char *name, const SgbNorm *norm, int64_t length, int type, SgbRowArgs *args,
                       SgbOutline *outline);

int32_t sgb_check_width(const char *name, int64_t width, int64_t least, int64_t most);
int32_t sgb_check_aligned(const SgbOutline *outline); // of the tensors that are listed so far
int32_t sgb_check_routing(int64_t experts, int64_t top_k);

int32_t sgb_check_project(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_project(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_project(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_project(SgbSink *sink, const void *problem, const void *choice);

// The choice for one launch of projections.
typedef struct {
    int variant;
    bool resident;
    uint64_t normalised; // in the workspace, unless x is resident
} SgbProjectChoice;

int32_t sgb_check_route(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_route(const SgbCpu *cpu, const void *problem);
void sgb_emit_route(SgbSink *sink, const void *problem, const void *choice);

typedef struct {
    SgbProjectArgs gate, down;
    SgbMixArgs mix;
} SgbExpertsProblem;

int32_t sgb_check_experts(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_experts(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_experts(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_experts(SgbSink *sink, const void *problem, const void *choice);

// Of those that the rows can choose. It is 1 for projections without experts.
static inline int64_t sgb_most_in_use(const SgbProjectArgs *args) {
    return args->routing.indices ? sgb_min(args->routing.experts, args->norm.rows * args->routing.top_k) : 1;
}

int32_t sgb_check_append(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_append(const SgbCpu *cpu, const void *problem);
void sgb_emit_append(SgbSink *sink, const void *problem, const void *choice);

#endif
