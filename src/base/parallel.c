#include "base/parallel.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/sizes.h"

// NVRTC recurses deeply, and some C libraries give a thread little stack.
enum { STACK_BYTES = 8 << 20 };

_Thread_local SgbPool *sgb_pool;

typedef struct {
    SgbTask *run;
    void *context;
    int64_t tasks;
    SgbWatch *watch;
    _Atomic int64_t next_task;
    atomic_int next_worker;
} Queue;

static void work(Queue *queue) {
    const int worker = queue->next_worker++;
    for (int64_t task = queue->next_task++; task < queue->tasks && !sgb_interrupted();
         task = queue->next_task++)
        queue->run(queue->context, task, worker);
}

static void *help(void *argument) {
    Queue *queue = argument;
    sgb_watcher.watch = queue->watch;
    work(queue);
    return NULL;
}

static void join(pthread_t helper) {
    while (sgb_watcher.asks && !sgb_interrupted()) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        const long nanoseconds = until.tv_nsec + SGB_WATCH_MILLISECONDS * 1000000L;
        until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
        if (pthread_timedjoin_np(helper, NULL, &until) == 0)
            return;
    }
    pthread_join(helper, NULL);
}

static void spread(Queue *queue, int threads, bool works) {
    const int64_t wanted = sgb_min(queue->tasks, sgb_min(threads, SGB_MAX_THREADS)) - works;
    pthread_t helpers[SGB_MAX_THREADS];
    pthread_attr_t attributes;
    int started = 0;
    if (wanted > 0 && pthread_attr_init(&attributes) == 0) {
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        while (started < wanted && pthread_create(&helpers[started], &attributes, help, queue) == 0)
            started++;
        pthread_attr_destroy(&attributes);
    }
    if (works || started == 0)
        work(queue);
    while (started > 0)
        join(helpers[--started]);
}

typedef struct {
    Queue *queue;
    pthread_t caller;
    fenv_t mode;
    atomic_int places, busy; // for helpers, and those at work
} Team;

// The pool's own wait could not ask the watch.
static void await_helpers(const Team *team) {
    const double soon = sgb_seconds() + 1e-3;
    while (team->busy && !sgb_interrupted())
        sgb_seconds() < soon ? sched_yield() : usleep(100);
}

static void take_part(void *argument) {
    Team *team = argument;
    if (pthread_equal(pthread_self(), team->caller)) {
        work(team->queue);
        await_helpers(team);
    } else if (team->places-- > 0) {
        fenv_t own;
        fegetenv(&own);
        fesetenv(&team->mode);
        team->busy++;
        help(team->queue);
        team->busy--;
        sgb_watcher.watch = NULL;
        fesetenv(&own);
    }
}

// All of the pool is woken, since a smaller team would end the other threads.
static void borrow(Queue *queue, int threads) {
    Team team = {queue, pthread_self(), .places = threads - 1};
    fegetenv(&team.mode);
    sgb_pool(take_part, &team, 0, 0);
}

void sgb_parallel_for(int64_t tasks, int threads, SgbTask *run, void *context) {
    Queue queue = {run, context, tasks, sgb_watcher.watch};
    if (sgb_pool && tasks > 1 && threads > 1)
        borrow(&queue, threads);
    else
        spread(&queue, threads, true);
}

void sgb_watched_for(int64_t tasks, int threads, SgbTask *run, void *context) {
    spread(&(Queue){run, context, tasks, sgb_watcher.watch}, threads, !sgb_watcher.asks);
}

int sgb_thread_count(int wanted) {
    cpu_set_t usable;
    int64_t count = wanted;
    if (count == 0)
        count =
            sched_getaffinity(0, sizeof usable, &usable) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&usable);
    return (int)sgb_max(1, sgb_min(count, SGB_MAX_THREADS));
}
