// Creating and destroying engines.
#ifndef SGB_RUNTIME_LIFETIME_H
#define SGB_RUNTIME_LIFETIME_H

#include "runtime/engine.h"

// Stand-ins for the driver and NVRTC, for tests. What is NULL is opened as usual.
typedef struct {
    const SgbDriver *driver;
    const SgbNvrtc *nvrtc;
} SgbPlatform;

int32_t sgb_engine_create_on(const SgbPlatform *platform, const SgbEngineOptions *options, SgbEngine **out);

#endif
