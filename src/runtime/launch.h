// The one executor: every kernel of every operation family is launched from here.
#ifndef SGB_OPS_LAUNCH_H
#define SGB_OPS_LAUNCH_H

#include "runtime/engine.h"

// One call's stay on a stream.
typedef struct {
    const SgbEngine *engine;
    CuHandle stream;
    SgbWorkspace workspace;
    SgbVisit visit;
    bool holds_scratch;
} SgbCall;

// Checks the caller's SgbLaunch, which may be NULL. It does not touch the driver.
int32_t sgb_call_prepare(SgbCall *call, const SgbEngine *engine, const SgbLaunch *launch);

// Makes the engine's context current. After a success, end the call.
int32_t sgb_call_begin(SgbCall *call);

// Swaps in the engine's scratch if the workspace is under `wanted` bytes and the scratch is both
// larger and free of any other stream or graph.
int32_t sgb_call_want_workspace(SgbCall *call, uint64_t wanted);

int32_t sgb_call_launch(const SgbCall *call, SgbFamilyIndex family, SgbStep *steps, int count);

// Gives `status`, or its own failure if that is SGB_OK.
int32_t sgb_call_end(SgbCall *call, int32_t status);

#endif
