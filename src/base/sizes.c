#include "base/sizes.h"

#include <string.h>

#include "base/error.h"

// Far above any struct, and low enough to catch a `size` that was never set.
enum { LARGEST_STRUCT = 4096 };

static int32_t declared_size(const void *caller, size_t least, const char *name, size_t *size) {
    uint64_t declared;
    if (!caller)
        return sgb_fail(SGB_ERR_INVALID_ARG, "the %s is NULL", name);
    memcpy(&declared, caller, sizeof declared);
    if (declared < least || declared > LARGEST_STRUCT)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s.size is %" PRIu64 ": set it to sizeof(%s), at least %zu",
                        name, declared, name, least);
    *size = (size_t)declared;
    return SGB_OK;
}

int32_t sgb_read_struct(void *to, size_t size, const void *from, size_t least, const char *name) {
    size_t declared = 0;
    SGB_TRY(declared_size(from, least, name, &declared));
    for (size_t i = size; i < declared; i++)
        if (((const unsigned char *)from)[i])
            return sgb_fail(SGB_ERR_INVALID_ARG,
                            "%s sets byte %zu, but this version knows only %zu bytes of it", name, i, size);
    memset(to, 0, size);
    memcpy(to, from, declared < size ? declared : size);
    return SGB_OK;
}

int32_t sgb_write_struct(void *to, const void *from, size_t size, size_t least, const char *name) {
    const size_t header = sizeof(uint64_t);
    size_t declared = 0;
    SGB_TRY(declared_size(to, least, name, &declared));
    memset((char *)to + header, 0, declared - header);
    memcpy((char *)to + header, (const char *)from + header, (declared < size ? declared : size) - header);
    return SGB_OK;
}
