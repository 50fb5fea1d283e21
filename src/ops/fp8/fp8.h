// What the files of the fp8 op share.
#ifndef SGB_OPS_FP8_FP8_H
#define SGB_OPS_FP8_FP8_H

#include "fp8/args.h"
#include "gated/args.h"
#include "ops/decoding/decoding.h"
#include "sgemm_bi/fp8.h"

// Encoding has a slot for each activation, after the one for none. Those of the variants follow, with one for
// each 16-bit type where they are projections.
enum {
    SGB_FP8_ENCODE_SLOTS,
    SGB_FP8_NORM_SLOT = SGB_FP8_ENCODE_SLOTS + 1 + SGB_ACTIVATIONS,
    SGB_FP8_PAD_SLOT,
    SGB_FP8_MIX_SLOT,
    SGB_FP8_VARIANT_SLOTS
};

// Without `rows` it is one of the projections.
typedef struct {
    SgbProjectVariant tile;
    int rows, across, stages; // the second counts warpgroups
    int cycles;               // of a step
} SgbFp8Variant;

extern const SgbFp8Variant sgb_fp8_variants[];
extern const int sgb_fp8_variant_count;
extern const SgbKernelTable sgb_fp8_kernels;

// The two backends have other bits, so a device has only one.
static inline bool sgb_fp8_allows(const SgbPlanner *planner, int variant) {
    return sgb_fp8_variants[variant].tile.wgmma == sgb_has_wgmma(planner->device) &&
           sgb_force_allows(&planner->force, variant);
}

static inline int sgb_fp8_threads(const SgbFp8Variant *v) {
    return v->rows ? 128 * (v->rows / 64 * v->across + v->tile.wgmma) : SGB_PROJECTING_THREADS;
}

// ---- Activations. These take an SgbEncodingArgs.

int32_t sgb_cpu_fp8_encode(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_fp8_encode(SgbPlanner *planner, const void *problem, void *choice); // which only refuses
void sgb_emit_fp8_encode(SgbSink *sink, const void *problem, const void *choice);

// Of x as it is.
static inline SgbEncodingArgs sgb_plain_encoding(uint64_t x, int type, int64_t rows, int64_t k,
                                                 int64_t pitch) {
    return (SgbEncodingArgs){{0, 0, (int32_t)rows, (int32_t)k},
                             {.x = x, .rows = rows, .length = k, .type = type},
                             0,
                             pitch,
                             SGB_NOT_GATED};
}

// Codes and then scales, in one piece of memory.
int64_t sgb_activation_bytes(const SgbActivations *a);
void sgb_place_activations(SgbActivations *a, uint64_t address);

// ---- Products

// Without an x, `input.to` holds the activations already.
typedef struct {
    SgbEncodingArgs input;
    SgbFp8GemmArgs gemm;
} SgbFp8Problem;

static inline int64_t sgb_fp8_matrices(const SgbFp8GemmArgs *gemm) {
    return (gemm->groups.offsets ? gemm->groups.count : INT64_C(1)) * gemm->parts;
}

int32_t sgb_cpu_fp8_product(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_fp8_product(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_fp8_product(SgbSink *sink, const void *problem, const void *choice);

// ---- Fused projections

typedef struct {
    SgbEncodingArgs input; // as in a product
    SgbProjectArgs args;
    SgbProjectScales scales;
} SgbFp8Projections;

typedef struct {
    int variant;
    bool resident;
    uint64_t activations; // in the workspace
} SgbFp8ProjectChoice;

typedef struct {
    SgbExpertsProblem experts;
    SgbProjectScales gate, down;
} SgbFp8Experts;

// Moves the layers' biases beside their scales.
SgbFp8Projections sgb_fp8_projections(SgbProjectArgs args, SgbProjectScales scales);

// The best that is allowed, or -1.
int sgb_fp8_projection_variant(const SgbPlanner *planner, const SgbProjectArgs *args);

int32_t sgb_cpu_fp8_project(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_fp8_project(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_fp8_project(SgbSink *sink, const void *problem, const void *choice);

int32_t sgb_cpu_fp8_experts(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_fp8_experts(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_fp8_experts(SgbSink *sink, const void *problem, const void *choice);

#endif
