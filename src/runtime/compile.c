// Compiling without a GPU, and the cache that this fills.
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "jit/cache.h"
#include "runtime/engine.h"

static int32_t read_optional(const SgbEngineOptions *given, SgbEngineOptions *options) {
    return sgb_read_options(given ? given : &(SgbEngineOptions){.size = sizeof *given}, options);
}

static int32_t compile_ops(const SgbCompiler *compiler, const SgbDevice *device, uint32_t families,
                           SgbKernelCallback each, void *user) {
    SgbKernelSpec *specs = NULL;
    int count = 0;
    SGB_TRY(sgb_list_kernels(families, device, &specs, &count));
    SgbImage *images = sgb_allocate((size_t)count, sizeof *images);
    const int32_t status =
        images ? sgb_compile_kernels(compiler, device, specs, count, images) : SGB_ERR_NO_MEMORY;
    for (int i = count - 1; status == SGB_OK && each && i >= 0; i--)
        each(user, &specs[i].info);
    sgb_free_images(images, count);
    free(specs);
    return status;
}

int32_t sgb_compile(const char *architecture, const SgbEngineOptions *given, SgbKernelCallback each,
                    void *user) {
    SgbEngineOptions options;
    int arch = 0;
    SGB_REQUIRE(architecture);
    SGB_TRY(read_optional(given, &options));
    SGB_TRY(sgb_parse_architecture(architecture, &arch));
    SgbDevice device = sgb_typical_device(arch);
    SgbCompiler compiler = {.cache_dir = options.cache_dir,
                            .threads = options.threads,
                            .log = {options.log, options.log_user},
                            .must_cache = options.flags & SGB_ENGINE_MUST_CACHE};
    SGB_TRY(sgb_nvrtc_open(&compiler.nvrtc, options.nvrtc_path, 0));
    SGB_TRY(sgb_choose_target(&compiler, &options, &device));
    if (device.target != device.arch && !options.architecture)
        sgb_note(&compiler.log, "this NVRTC does not know %s, which therefore gets PTX for compute_%d",
                 architecture, device.target);
    return compile_ops(&compiler, &device, sgb_with_needed_ops(options.families), each, user);
}

static int32_t trim_cache(const SgbEngineOptions *given, int64_t limit, SgbCacheInfo *info) {
    SgbEngineOptions options;
    SgbCache cache;
    SGB_TRY(read_optional(given, &options));
    sgb_cache_open(&cache, options.cache_dir, &(SgbLog){options.log, options.log_user});
    const SgbCacheUsage usage = sgb_cache_trim(&cache, limit);
    *info = (SgbCacheInfo){.usable = cache.folder >= 0,
                           .entries = (int32_t)usage.entries,
                           .bytes = (uint64_t)usage.bytes,
                           .limit_bytes = SGB_CACHE_LIMIT_BYTES};
    snprintf(info->path, sizeof info->path, "%.*s", (int)sizeof info->path - 1, cache.path);
    sgb_cache_close(&cache);
    return usage.listed ? SGB_OK : sgb_fail(SGB_ERR_IO, "the files in %s could not be listed", info->path);
}

int32_t sgb_cache_info(const SgbEngineOptions *options, SgbCacheInfo *info) {
    SgbCacheInfo ours;
    SGB_TRY(trim_cache(options, INT64_MAX, &ours));
    return sgb_write_struct(info, &ours, sizeof ours, SGB_SIZE_THROUGH(SgbCacheInfo, limit_bytes),
                            "SgbCacheInfo");
}

int32_t sgb_cache_clear(const SgbEngineOptions *options) {
    SgbCacheInfo left;
    SGB_TRY(trim_cache(options, 0, &left));
    if (*left.path && !left.usable)
        return sgb_fail(SGB_ERR_IO,
                        "%s cannot be opened, or other users can write to it, so it was left alone",
                        left.path);
    if (left.entries > 0)
        return sgb_fail(SGB_ERR_IO, "%" PRId32 " entries of %s could not be removed", left.entries,
                        left.path);
    return SGB_OK;
}
