#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local char last_error[SGB_MESSAGE_BYTES];

void sgb_set_error(const char *format, ...) {
    char message[SGB_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_error, message, strlen(message) + 1);
}

const char *sgb_last_error(void) {
    return last_error;
}

void *sgb_allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size ? size : 1);
    if (!memory)
        sgb_set_error("out of host memory for %zu items of %zu bytes", count, size);
    return memory;
}
