// One compiled kernel.
#ifndef SGB_JIT_IMAGE_H
#define SGB_JIT_IMAGE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *code; // a cubin, or PTX with its terminator; free() it
    size_t size;
    int32_t registers, spill_bytes;
    bool cached;
} SgbImage;

#endif
