// The one executor: every kernel of every op is launched from here.
#ifndef SGB_RUNTIME_LAUNCH_H
#define SGB_RUNTIME_LAUNCH_H

#include "runtime/engine.h"
#include "runtime/steps.h"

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

// Makes the engine's context current, for a call that `waits` or not. After a success, end the call.
int32_t sgb_call_begin(SgbCall *call, bool waits);

// Swaps in the engine's scratch if that is larger than the workspace, and free of any other stream or graph.
int32_t sgb_call_borrow_scratch(SgbCall *call);

// Gives `status`, or its own failure if that is SGB_OK.
int32_t sgb_call_end(SgbCall *call, int32_t status);

// The context must be current.
int32_t sgb_launch_step(const SgbContext *context, CuHandle function, CuHandle stream, SgbStep *step);

#endif
