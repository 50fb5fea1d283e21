// Spreads independent tasks over short-lived threads, and tells the time.
#ifndef SGB_BASE_PARALLEL_H
#define SGB_BASE_PARALLEL_H

#include <stdint.h>

enum { SGB_MAX_THREADS = 256 };

// `worker` is below the number of threads, and no two tasks with the same one run at once.
typedef void SgbTask(void *context, int64_t task, int worker);

// The calling thread works too, so this finishes even if no thread can be started. After an interrupt, the
// remaining tasks are dropped.
void sgb_parallel_for(int64_t tasks, int threads, SgbTask *run, void *context);

// The same, for long tasks in which a watch cannot be asked. A thread that has one leaves them to helpers.
void sgb_watched_for(int64_t tasks, int threads, SgbTask *run, void *context);

// `wanted`, or the number of usable cores if that is 0; at most SGB_MAX_THREADS.
int sgb_thread_count(int wanted);

// From an arbitrary start.
double sgb_seconds(void);

#endif
