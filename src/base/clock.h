// Tells the time.
#ifndef SGB_BASE_CLOCK_H
#define SGB_BASE_CLOCK_H

#include <time.h>

// From an arbitrary start.
static inline double sgb_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
