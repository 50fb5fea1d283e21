#include "base/interrupt.h"

#include "base/clock.h"
#include "base/error.h"

_Thread_local SgbWatcher sgb_watcher;

bool sgb_interrupted(void) {
    SgbWatch *watch = sgb_watcher.watch;
    if (!watch)
        return false;
    if (sgb_watcher.asks && !watch->stopped) {
        const double now = sgb_seconds();
        if (watch->next > 0 && now >= watch->next)
            watch->stopped = watch->wants_stop(watch);
        if (now >= watch->next)
            watch->next = now + 1e-3 * SGB_WATCH_MILLISECONDS;
    }
    return watch->stopped;
}

int32_t sgb_interrupt_status(void) {
    return sgb_interrupted() ? sgb_fail(SGB_ERR_INTERRUPTED, "the call was interrupted") : SGB_OK;
}
