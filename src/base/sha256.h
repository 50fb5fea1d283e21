// SHA-256, as in FIPS 180-4.
#ifndef SGB_BASE_SHA256_H
#define SGB_BASE_SHA256_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t state[8];
    uint64_t length;
    unsigned char block[64];
} SgbHash;

// In hexadecimal.
typedef struct {
    char text[65];
} SgbDigest;

SgbHash sgb_hash_start(void);
void sgb_hash_add(SgbHash *hash, const void *data, size_t size);
// With its terminator, so that neighbouring strings cannot run together.
void sgb_hash_add_text(SgbHash *hash, const char *text);
SgbDigest sgb_hash_finish(SgbHash hash);

#endif
