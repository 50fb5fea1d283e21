// The caller's log callback.
#ifndef SGB_BASE_LOG_H
#define SGB_BASE_LOG_H

#include "sgemm_bi/engine.h"

typedef struct {
    SgbLogCallback callback;
    void *user;
} SgbLog;

__attribute__((format(printf, 2, 3))) void sgb_note(const SgbLog *log, const char *format, ...);

#endif
