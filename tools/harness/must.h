// Programs, unlike the library, stop at the first failure that they did not expect.
#ifndef SGB_HARNESS_MUST_H
#define SGB_HARNESS_MUST_H

#include <stddef.h>
#include <stdint.h>

// Prints the message and exits with 1.
__attribute__((format(printf, 1, 2))) _Noreturn void die(const char *format, ...);

// Dies with the library's last error unless the status is SGB_OK.
void must(int32_t status);

// Zeroed.
void *must_allocate(size_t count, size_t size);

#endif
