// Lets the thread that made a long call, on a CPU or in the compiler, end it early.
#ifndef SGB_BASE_INTERRUPT_H
#define SGB_BASE_INTERRUPT_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

// Only a thread with a watch can get it, so the C interface never gives it.
enum { SGB_ERR_INTERRUPTED = -1 };

enum { SGB_WATCH_MILLISECONDS = 100 };

typedef struct SgbWatch SgbWatch;
struct SgbWatch {
    bool (*wants_stop)(SgbWatch *watch); // asked on the calling thread, every SGB_WATCH_MILLISECONDS
    double next;
    atomic_bool stopped;
};

// A thread's part in a call. Helpers only learn what the calling thread was told.
typedef struct {
    SgbWatch *watch; // or NULL
    bool asks;
} SgbWatcher;

extern _Thread_local SgbWatcher sgb_watcher;

// Once it is true it stays so. The call must then fail, since its results are incomplete.
bool sgb_interrupted(void);

// SGB_OK or SGB_ERR_INTERRUPTED.
int32_t sgb_interrupt_status(void);

#endif
