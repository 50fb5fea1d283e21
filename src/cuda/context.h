// A GPU, its context, and visits to that context from any thread.
#ifndef SGB_CUDA_CONTEXT_H
#define SGB_CUDA_CONTEXT_H

#include <stdbool.h>

#include "base/device.h"
#include "cuda/driver.h"

typedef struct {
    SgbDriver driver;
    SgbDevice device;
    CuHandle handle;
    bool retained; // `handle` is the primary context, and this holds a reference to it
    int ordinal, driver_version;
    char name[96];
} SgbContext;

// Takes the caller's context, or with 0 retains the primary one of GPU `ordinal`. The driver table
// must be set. Close the context whether or not this succeeds.
int32_t sgb_context_open(SgbContext *context, int ordinal, CuHandle callers);
void sgb_context_close(SgbContext *context);

// What to undo when leaving.
typedef struct {
    bool pushed, relaxed;
    bool green; // the thread's green context stayed current
    int capture_mode;
} SgbVisit;

// Makes the context current. With `allocates`, the thread may also allocate and wait while another
// one captures a graph. After a success, leave.
int32_t sgb_context_enter(const SgbContext *context, bool allocates, SgbVisit *visit);

// The same, for work on `stream`. CUDA's default streams belong to whichever context is current, so for those
// a green context that is a part of this one stays current.
int32_t sgb_context_enter_for(const SgbContext *context, CuHandle stream, bool allocates, SgbVisit *visit);

// Leaves the thread as it was found. Gives `status`, or its own failure if that is SGB_OK.
int32_t sgb_context_leave(const SgbContext *context, SgbVisit *visit, int32_t status);

#endif
