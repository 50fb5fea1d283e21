// Spreads independent tasks over short-lived threads or a borrowed pool.
#ifndef SGB_BASE_PARALLEL_H
#define SGB_BASE_PARALLEL_H

#include <stdint.h>

enum { SGB_MAX_THREADS = 256 };

// `worker` is below the number of threads, and no two tasks with the same one run at once.
typedef void SgbTask(void *context, int64_t task, int worker);

// OpenMP's GOMP_parallel. With 0 threads and no flags, it runs `member` on each of the caller's pool, and on
// the caller.
typedef void SgbPool(void (*member)(void *), void *argument, unsigned threads, unsigned flags);

// While it is set, this thread's sgb_parallel_for starts no threads. They would have to share the cores with
// the pool's, which spin between jobs.
extern _Thread_local SgbPool *sgb_pool;

// The calling thread works too, so this finishes even if no thread can be started. After an interrupt, the
// remaining tasks are dropped.
void sgb_parallel_for(int64_t tasks, int threads, SgbTask *run, void *context);

// The same, for long tasks in which a watch cannot be asked. A thread that has one leaves them to helpers.
void sgb_watched_for(int64_t tasks, int threads, SgbTask *run, void *context);

// `wanted`, or the number of usable cores if that is 0; at most SGB_MAX_THREADS.
int sgb_thread_count(int wanted);

#endif
