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

// The fp8 op takes these two as well.
#define SGB_LAYER_ADDRESSES(name) .name.out = 1, .name.weight = 1, .name.bias = 1, .name##_scales = 1
#define SGB_PROJECT_DESCRIPTOR                                                                               \
    SGB_DESCRIPTOR(SgbProject, force, offsetof(SgbProject, force), .x = 1, .norm.weight = 1,                 \
                   SGB_LAYER_ADDRESSES(first), SGB_LAYER_ADDRESSES(second), SGB_LAYER_ADDRESSES(third),      \
                   .residual = 1)
#define SGB_EXPERTS_DESCRIPTOR                                                                               \
    SGB_DESCRIPTOR(SgbExperts, force, offsetof(SgbExperts, force), .out = 1, .x = 1, .indices = 1,           \
                   .weights = 1, .gate_up = 1, .down = 1, .residual = 1, .gate_up_scales = 1,                \
                   .down_scales = 1)

// Lists its weight, and gives the norm of rows of this length and type.
int32_t sgb_check_norm(const char *name, const SgbNorm *norm, int64_t length, int type, SgbRowArgs *args,
                       SgbOutline *outline);

int32_t sgb_check_width(const char *name, int64_t width, int64_t least, int64_t most);
int32_t sgb_check_aligned(const SgbOutline *outline); // of the tensors that are listed so far
int32_t sgb_check_routing(int64_t experts, int64_t top_k);

// `term_bytes` is 2, or 1 for the weights of the fp8 op, which checks their format and scales.
int32_t sgb_check_projections(const SgbProject *p, int term_bytes, SgbProjectArgs *args, SgbOutline *outline);

// How a CPU runs layer `index`, or that of an expert, on x.
typedef struct {
    int32_t (*run)(const SgbCpu *cpu, const SgbProjectArgs *args, int index, int64_t expert,
                   const void *context);
    const void *context;
} SgbCpuLayers;

extern const SgbCpuLayers sgb_cpu_dense_layers;

int32_t sgb_cpu_projections(const SgbCpu *cpu, SgbProjectArgs args, int64_t expert, SgbCpuLayers layers);

typedef struct {
    const char *name;
    bool wgmma;
    int tile, step; // columns and terms
} SgbProjectVariant;

typedef struct {
    const SgbProjectVariant *variant;
    int term_bytes;
    int64_t resident_bytes; // 0 unless x is resident
    int scale_bytes;        // for each stage, after all of those
} SgbProjectLayout;

enum { SGB_PROJECTING_THREADS = SGB_NORM_THREADS + 64 };

void sgb_describe_projections(SgbKernelSpec *spec, const SgbProjectVariant *v, int term_bytes);
int64_t sgb_norm_weight_bytes(const SgbRowArgs *norm);
int64_t sgb_resident_bytes(const SgbProjectVariant *v,
                           const SgbRowArgs *x); // of its values and its norm's weight

// In columns that a multiprocessor loads.
int64_t sgb_projections_cost(const SgbDevice *device, SgbProjectArgs args, const SgbProjectVariant *v);

// Completes the arguments, and all of the step but its slot.
void sgb_start_projections(SgbStep *step, const SgbDevice *device, const SgbProjectLayout *layout,
                           SgbTmaProjectArgs *all);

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

int32_t sgb_check_mixture(const SgbExperts *e, int term_bytes, SgbExpertsProblem *problem,
                          SgbOutline *outline);
int32_t sgb_cpu_mixture(const SgbCpu *cpu, const SgbExpertsProblem *p, SgbCpuLayers gate, SgbCpuLayers down);

// Where the results of the two launches lie in the workspace.
typedef struct {
    uint64_t hidden, results;
} SgbExpertsRoom;

SgbExpertsRoom sgb_reserve_for_experts(SgbPlanner *planner, const SgbExpertsProblem *p);
void sgb_place_experts(SgbExpertsProblem *p, uint64_t workspace, SgbExpertsRoom room);
void sgb_emit_mix(SgbSink *sink, uint32_t family, int slot, const SgbMixArgs *mix);

int32_t sgb_check_experts(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_experts(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_experts(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_experts(SgbSink *sink, const void *problem, const void *choice);

// Of those that the rows can choose. It is 1 for projections without experts.
static inline int64_t sgb_most_in_use(const SgbProjectArgs *args) {
    return args->routing.indices ? sgb_min(args->routing.experts, args->norm.rows * args->routing.top_k) : 1;
}

// The second launch of experts has rows for each one in use.
static inline int64_t sgb_rows_of_x(const SgbProjectArgs *args) {
    return args->norm.rows * (args->activation == SGB_NOT_GATED ? sgb_most_in_use(args) : 1);
}

int32_t sgb_check_append(const void *descriptor, void *problem, SgbOutline *outline);
int32_t sgb_cpu_append(const SgbCpu *cpu, const void *problem);
void sgb_emit_append(SgbSink *sink, const void *problem, const void *choice);

#endif
