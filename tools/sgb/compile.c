// sgb compile and sgb cache
#include <stdio.h>
#include <stdlib.h>

#include "cli.h"

typedef struct {
    int kernels, spilling;
    bool specialized; // which kernels to list
} Totals;

static void print_kernel(void *user, const SgbKernelInfo *info) {
    Totals *totals = user;
    if (info->specialized != totals->specialized)
        return;
    if (totals->kernels++ == 0)
        printf("%-44s %7s %9s %12s %11s\n", "kernel", "threads", "registers", "shared bytes", "spill bytes");
    totals->spilling += info->spill_bytes > 0;
    printf("%-44s %7d %9d %12d %11d\n", info->name, info->threads, info->registers, info->shared_bytes,
           info->spill_bytes);
}

int run_compile(const Arguments *arguments) {
    Totals totals = {0};
    SgbEngineOptions options = arguments->engine;
    options.flags |= SGB_ENGINE_EVERY_VARIANT | SGB_ENGINE_MUST_CACHE;
    if (!arguments->arch)
        usage_error("compile needs --arch, such as --arch sm_90a");
    int32_t status = sgb_compile(arguments->arch, &options, print_kernel, &totals);
    options.flags |= SGB_ENGINE_SPECIALIZED; // which is what Python looks for in the cache
    totals.specialized = true;
    if (status == SGB_OK)
        status = sgb_compile(arguments->arch, &options, print_kernel, &totals);
    clear_progress();
    if (status == SGB_ERR_INVALID_ARG || status == SGB_ERR_UNSUPPORTED_ARCH)
        usage_error("%s", sgb_last_error());
    must(status);
    printf("%d kernels for %s, %d with spills\n", totals.kernels, arguments->arch, totals.spilling);
    return EXIT_SUCCESS;
}

int run_cache(const Arguments *arguments) {
    SgbCacheInfo info = {.size = sizeof info};
    if (arguments->clear)
        must(sgb_cache_clear(&arguments->engine));
    must(sgb_cache_info(&arguments->engine, &info));
    if (info.usable)
        printf("%s: %d kernels, %.1f of at most %.0f MiB\n", info.path, info.entries,
               (double)info.bytes / 0x1p20, (double)info.limit_bytes / 0x1p20);
    else if (*info.path)
        printf("%s: not used\n", info.path);
    else
        printf("The cache is off.\n");
    return EXIT_SUCCESS;
}
