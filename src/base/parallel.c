#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "base/sizes.h"

// NVRTC recurses deeply, and some C libraries give a thread little stack.
enum { STACK_BYTES = 8 << 20 };

typedef struct {
    SgbTask *run;
    void *context;
    int64_t tasks;
    _Atomic int64_t next_task;
    atomic_int next_worker;
} Queue;

static void *work(void *argument) {
    Queue *queue = argument;
    const int worker = queue->next_worker++;
    for (int64_t task = queue->next_task++; task < queue->tasks; task = queue->next_task++)
        queue->run(queue->context, task, worker);
    return NULL;
}

void sgb_parallel_for(int64_t tasks, int threads, SgbTask *run, void *context) {
    Queue queue = {.run = run, .context = context, .tasks = tasks};
    const int64_t wanted = sgb_min(tasks, sgb_min(threads, SGB_MAX_THREADS)) - 1;
    pthread_t helpers[SGB_MAX_THREADS];
    pthread_attr_t attributes;
    int started = 0;
    if (wanted > 0 && pthread_attr_init(&attributes) == 0) {
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        while (started < wanted && pthread_create(&helpers[started], &attributes, work, &queue) == 0)
            started++;
        pthread_attr_destroy(&attributes);
    }
    work(&queue);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}

int sgb_thread_count(int wanted) {
    cpu_set_t usable;
    int64_t count = wanted;
    if (count == 0)
        count =
            sched_getaffinity(0, sizeof usable, &usable) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&usable);
    return (int)sgb_max(1, sgb_min(count, SGB_MAX_THREADS));
}

double sgb_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
