// This thread's last error.
#ifndef SGB_BASE_ERROR_H
#define SGB_BASE_ERROR_H

#include <inttypes.h>
#include <stddef.h>

#include "sgemm_bi/core.h"

enum { SGB_MESSAGE_BYTES = 4096 };

// The arguments may include sgb_last_error().
__attribute__((format(printf, 1, 2), cold)) void sgb_set_error(const char *format, ...);

// Records a message and gives the status. It is a macro so that analysers see which status that is.
#define sgb_fail(status, ...) (sgb_set_error(__VA_ARGS__), (int32_t)(status))

// Returns from the calling function unless the call succeeds. For functions that own nothing yet.
#define SGB_TRY(call)                                                                                        \
    do {                                                                                                     \
        const int32_t tried = (call);                                                                        \
        if (tried != SGB_OK)                                                                                 \
            return tried;                                                                                    \
    } while (0)

#define SGB_REQUIRE(pointer)                                                                                 \
    SGB_TRY((pointer) ? SGB_OK : sgb_fail(SGB_ERR_INVALID_ARG, "%s is NULL", #pointer))

// Zeroed memory, or NULL with the message for SGB_ERR_NO_MEMORY recorded.
void *sgb_allocate(size_t count, size_t size);

#endif
