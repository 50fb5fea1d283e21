#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/error.h"

void sgb_note(const SgbLog *log, const char *format, ...) {
    char message[SGB_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (log->callback)
        log->callback(log->user, message, 0, 0);
}
