// Whatever an entry's file holds, the cache gives back the kernel that was stored or nothing.
// The input's first two bytes say where the rest overwrites a good entry, and the third where that is cut
// off.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "jit/cache.h"
#include "support/test.h"

static Folder folder;
static SgbCache cache;

static void clean_up(void) {
    sgb_cache_close(&cache);
    remove_folder(&folder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static char code[] = "a kernel's code";
    const SgbImage stored = {code, sizeof code, 40, 0, false};
    const SgbDigest key = sgb_hash_finish(sgb_hash_start());
    if (!*folder.text) {
        folder = make_folder();
        sgb_cache_open(&cache, folder.text, &(SgbLog){0});
        atexit(clean_up);
    }
    if (size < 3)
        return 0;
    char name[128];
    snprintf(name, sizeof name, "%s.kernel", key.text);
    const int file = sgb_cache_write(&cache, &key, &stored) ? openat(cache.folder, name, O_WRONLY) : -1;
    if (pwrite(file, data + 3, size - 3, data[0] + data[1]) < 0 ||
        (data[2] && ftruncate(file, data[2] - 1) != 0))
        abort();
    close(file);

    SgbImage image;
    const bool found = sgb_cache_read(&cache, &key, &image);
    if (found ? image.size != sizeof code || memcmp(image.code, code, sizeof code) != 0 ||
                    image.registers != 40 || image.spill_bytes
              : image.code || (size == 3 && !data[2]))
        abort();
    free(image.code);
    return 0;
}
