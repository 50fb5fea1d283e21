// What the parts of the delta op share. Its problem is an SgbDeltaArgs.
#ifndef SGB_OPS_DELTA_DELTA_H
#define SGB_OPS_DELTA_DELTA_H

#include "delta/args.h"
#include "runtime/operation.h"
#include "runtime/sequences.h"

// Counts the tiles and reserves the workspace, apart from the rooms. Its addresses are offsets until it is
// moved.
void sgb_lay_out_delta(SgbPlanner *planner, SgbDeltaArgs *args);
void sgb_move_delta(SgbDeltaArgs *args, uint64_t workspace);

// Whether a call has this phase.
bool sgb_delta_has_phase(const SgbDeltaArgs *args, SgbDeltaPhase phase);

int32_t sgb_cpu_delta(const SgbCpu *cpu, const void *problem);
int32_t sgb_choose_delta(SgbPlanner *planner, const void *problem, void *choice);
void sgb_emit_delta(SgbSink *sink, const void *problem, const void *choice);

typedef enum { SGB_DELTA_WGMMA, SGB_DELTA_MMA, SGB_DELTA_GENERAL, SGB_DELTA_VARIANTS } SgbDeltaVariant;

typedef enum {
    SGB_DELTA_PREPARE,
    SGB_DELTA_SCAN,
    SGB_DELTA_SCAN_BACKWARD,
    SGB_DELTA_GRADIENTS,
    SGB_DELTA_STEP,
    SGB_DELTA_SUM_HEADS,
    SGB_DELTA_ROLES
} SgbDeltaRole;

// What a kernel might be compiled for. sgb_delta_slot() drops what its role does not need.
typedef struct {
    SgbDeltaRole role;
    SgbDeltaVariant variant;
    bool is_f16, is_delta;
    int atoms, groups;
} SgbDeltaKernel;

int sgb_delta_slot(SgbDeltaKernel kernel);
int sgb_delta_threads(SgbDeltaKernel kernel);

// For a scan, of one stage. The others may be launched with more.
int sgb_delta_shared_bytes(SgbDeltaKernel kernel);

extern const SgbKernelTable sgb_delta_kernels;

#endif
