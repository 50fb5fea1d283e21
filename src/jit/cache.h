// The disk cache of compiled kernels. It only ever saves time: whatever goes wrong, the kernel is compiled.
#ifndef SGB_JIT_CACHE_H
#define SGB_JIT_CACHE_H

#include <limits.h>

#include "base/error.h"
#include "base/log.h"
#include "base/sha256.h"
#include "jit/image.h"

enum { SGB_CACHE_LIMIT_BYTES = 256 << 20 };

typedef struct {
    int folder; // a descriptor, or -1 if the cache is off
    char path[PATH_MAX];
    char fault[SGB_MESSAGE_BYTES]; // why the folder that was named is not used
} SgbCache;

// `option` is the engine option cache_dir. The log is told why a folder is not used.
void sgb_cache_open(SgbCache *cache, const char *option, const SgbLog *log);
void sgb_cache_close(SgbCache *cache);

// False unless a whole, undamaged entry for exactly this key is there.
bool sgb_cache_read(const SgbCache *cache, const SgbDigest *key, SgbImage *image);

// Other processes see the whole entry or none of it. After a failure in an open cache, errno says why.
bool sgb_cache_write(const SgbCache *cache, const SgbDigest *key, const SgbImage *image);

typedef struct {
    int64_t entries, bytes;
    bool listed; // or else nothing was counted or removed
} SgbCacheUsage;

// Removes the least recently used entries until `limit` bytes are left, and gives what is left.
// It touches no file that the cache did not name.
SgbCacheUsage sgb_cache_trim(const SgbCache *cache, int64_t limit);

#endif
