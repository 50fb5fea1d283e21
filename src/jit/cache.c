#include "jit/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { KEY_CHARS = 64, LARGEST_IMAGE = 16 << 20, ABANDONED_SECONDS = 3600 };

static const char MAGIC[8] = "SGBKRN1";
static const char SUFFIX[] = ".kernel";

// An entry is this header and then the code. The checksum covers all that follows it.
typedef struct {
    char magic[8];
    char checksum[KEY_CHARS];
    char key[KEY_CHARS];
    uint64_t size;
    int32_t registers, spill_bytes;
} Header;

typedef struct {
    char text[KEY_CHARS + 64];
} Name;

static Name entry_name(const SgbDigest *key) {
    Name name;
    snprintf(name.text, sizeof name.text, "%s%s", key->text, SUFFIX);
    return name;
}

static Header make_header(const SgbDigest *key, const SgbImage *image) {
    Header header = {.size = image->size, .registers = image->registers, .spill_bytes = image->spill_bytes};
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    memcpy(header.key, key->text, KEY_CHARS);
    SgbHash hash = sgb_hash_start();
    sgb_hash_add(&hash, (const char *)&header + offsetof(Header, key), sizeof header - offsetof(Header, key));
    sgb_hash_add(&hash, image->code, image->size);
    const SgbDigest checksum = sgb_hash_finish(hash);
    memcpy(header.checksum, checksum.text, KEY_CHARS);
    return header;
}

// Entries are code that will run, so nobody but this user and root may be able to write them.
static bool trusted(const struct stat *status) {
    return (status->st_uid == geteuid() || status->st_uid == 0) && !(status->st_mode & (S_IWGRP | S_IWOTH));
}

// Leaves the path empty if the cache is off.
static void choose_path(SgbCache *cache, const char *option, const SgbLog *log) {
    const char *root = option ? option : secure_getenv("SGB_CACHE_DIR"), *below = "";
    if (!root) {
        root = secure_getenv("XDG_CACHE_HOME");
        below = "/sgemm-bi";
        if (!root || *root != '/') {
            root = secure_getenv("HOME");
            below = "/.cache/sgemm-bi";
        }
        if (!root || !*root) {
            sgb_note(log, "kernels are not cached: none of SGB_CACHE_DIR, XDG_CACHE_HOME and HOME is set");
            root = below = "";
        }
    }
    if (snprintf(cache->path, sizeof cache->path, "%s%s", root, below) >= (int)sizeof cache->path) {
        snprintf(cache->fault, sizeof cache->fault, "the folder's name is too long");
        *cache->path = '\0';
    }
}

// Gives the errno of the first folder that is missing and cannot be made, or 0.
static int make_folders(char *path) {
    int error = 0;
    for (char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        const char kept = *end;
        *end = '\0';
        if (mkdir(path, 0755) != 0 && errno != EEXIST && !error)
            error = errno;
        *end = kept;
    }
    return error;
}

static void open_folder(SgbCache *cache) {
    struct stat status;
    const int unmade = make_folders(cache->path);
    cache->folder = open(cache->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (cache->folder < 0) {
        snprintf(cache->fault, sizeof cache->fault, "%.512s: %s", cache->path,
                 strerror(unmade ? unmade : errno));
    } else if (fstat(cache->folder, &status) != 0 || !trusted(&status)) {
        snprintf(cache->fault, sizeof cache->fault, "other users can write to %.512s", cache->path);
        sgb_cache_close(cache);
    }
}

void sgb_cache_open(SgbCache *cache, const char *option, const SgbLog *log) {
    cache->folder = -1;
    *cache->fault = '\0';
    choose_path(cache, option, log);
    if (*cache->path)
        open_folder(cache);
    if (*cache->fault)
        sgb_note(log, "kernels are not cached: %s", cache->fault);
}

void sgb_cache_close(SgbCache *cache) {
    if (cache->folder >= 0)
        close(cache->folder);
    cache->folder = -1;
}

// A short read or write of a regular file means that it is damaged or the disk is full.
static bool read_entry(int file, const SgbDigest *key, SgbImage *image) {
    struct stat status;
    Header header;
    if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || !trusted(&status) ||
        read(file, &header, sizeof header) != (ssize_t)sizeof header || header.size == 0 ||
        header.size > LARGEST_IMAGE || (uint64_t)status.st_size != sizeof header + header.size)
        return false;
    *image = (SgbImage){malloc(header.size), header.size, header.registers, header.spill_bytes, true};
    if (!image->code || read(file, image->code, image->size) != (ssize_t)image->size)
        return false;
    const Header expected = make_header(key, image);
    return memcmp(&header, &expected, sizeof header) == 0;
}

bool sgb_cache_read(const SgbCache *cache, const SgbDigest *key, SgbImage *image) {
    const Name name = entry_name(key);
    const int file = cache->folder < 0
                         ? -1
                         : openat(cache->folder, name.text, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    *image = (SgbImage){0};
    if (file < 0)
        return false;
    const bool whole = read_entry(file, key, image);
    if (whole) {
        futimens(file, NULL); // marks it as recently used, where the cache is writable
    } else {
        free(image->code);
        *image = (SgbImage){0};
    }
    close(file);
    return whole;
}

bool sgb_cache_write(const SgbCache *cache, const SgbDigest *key, const SgbImage *image) {
    static atomic_uint serial;
    const Name name = entry_name(key);
    Name draft;
    snprintf(draft.text, sizeof draft.text, "%s%s.%d-%u", key->text, SUFFIX, (int)getpid(), serial++);
    const int file = cache->folder < 0
                         ? -1
                         : openat(cache->folder, draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (file < 0)
        return false;
    const Header header = make_header(key, image);
    errno = ENOSPC; // for a short write
    const bool written = write(file, &header, sizeof header) == (ssize_t)sizeof header &&
                         write(file, image->code, image->size) == (ssize_t)image->size;
    if (close(file) == 0 && written && renameat(cache->folder, draft.text, cache->folder, name.text) == 0)
        return true;
    const int error = errno;
    unlinkat(cache->folder, draft.text, 0);
    errno = error;
    return false;
}

typedef struct {
    Name name;
    int64_t bytes;
    struct timespec used;
} Entry;

static int newest_first(const void *left, const void *right) {
    const struct timespec *a = &((const Entry *)left)->used, *b = &((const Entry *)right)->used;
    if (a->tv_sec != b->tv_sec)
        return a->tv_sec < b->tv_sec ? 1 : -1;
    return (a->tv_nsec < b->tv_nsec) - (a->tv_nsec > b->tv_nsec);
}

static int is_ours(const struct dirent *file) {
    return strspn(file->d_name, "0123456789abcdef") == KEY_CHARS && strlen(file->d_name) < sizeof(Name) &&
           strncmp(file->d_name + KEY_CHARS, SUFFIX, strlen(SUFFIX)) == 0;
}

// False for a draft, which is removed if its writer must have died.
static bool inspect(const SgbCache *cache, const char *name, Entry *entry) {
    struct stat status;
    if (fstatat(cache->folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0)
        return false;
    if (strcmp(name + KEY_CHARS, SUFFIX) != 0) {
        if (time(NULL) - status.st_mtime > ABANDONED_SECONDS)
            unlinkat(cache->folder, name, 0);
        return false;
    }
    *entry = (Entry){.bytes = status.st_size, .used = status.st_mtim};
    memcpy(entry->name.text, name, KEY_CHARS + sizeof SUFFIX);
    return true;
}

SgbCacheUsage sgb_cache_trim(const SgbCache *cache, int64_t limit) {
    SgbCacheUsage left = {0};
    struct dirent **files = NULL;
    const int found = cache->folder < 0 ? 0 : scandirat(cache->folder, ".", &files, is_ours, NULL);
    Entry *entries = found > 0 ? calloc((size_t)found, sizeof *entries) : NULL;
    size_t count = 0;
    left.listed = found == 0 || entries;
    for (int i = 0; i < found; i++) {
        count += entries && inspect(cache, files[i]->d_name, &entries[count]);
        free(files[i]);
    }
    if (count > 0)
        qsort(entries, count, sizeof *entries, newest_first);
    int64_t newer = 0;
    for (size_t i = 0; i < count; i++) {
        newer += entries[i].bytes;
        if ((newer > limit || limit == 0) && unlinkat(cache->folder, entries[i].name.text, 0) == 0)
            continue;
        left.entries++;
        left.bytes += entries[i].bytes;
    }
    free(entries);
    free(files);
    return left;
}
