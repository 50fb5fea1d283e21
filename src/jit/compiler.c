#include "jit/compiler.h"

#include <errno.h>
#include <locale.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "jit/cache.h"
#include "jit/sources.h"

enum {
    NVRTC_WITH_MINIMAL = 12040, // leaves out built-in headers, which only one thread at a time can parse
    NVRTC_WITH_CACHE = 12090,   // starts CUDA for a cache of its own, unless it is told not to
    MOST_ARCHS = 128
};

typedef struct {
    const SgbCompiler *compiler;
    bool ptx;
    SgbKernelSpec *specs;
    SgbImage *images;
    char arch_option[32];
    const char *options[8];
    int option_count;
    SgbCache cache;
    SgbHash common_key; // of all that every kernel's key has

    pthread_mutex_t lock; // for what follows, and for the log
    _Atomic int32_t status;
    char message[SGB_MESSAGE_BYTES];
    int done, total, stored, unstored;
} Build;

int32_t sgb_choose_target(const SgbCompiler *compiler, const SgbEngineOptions *options, SgbDevice *device) {
    const SgbNvrtc *nvrtc = &compiler->nvrtc;
    int count = 0, archs[MOST_ARCHS] = {0};
    SGB_TRY(SGB_NVRTC(nvrtc, nvrtcGetNumSupportedArchs, &count));
    if (count > MOST_ARCHS)
        return sgb_fail(SGB_ERR_PANIC, "NVRTC lists %d architectures, and there is room for %d", count,
                        MOST_ARCHS);
    SGB_TRY(SGB_NVRTC(nvrtc, nvrtcGetSupportedArchs, archs));
    if (options->architecture)
        SGB_TRY(sgb_limit_device(device, options->architecture));
    const int newest = device->target;
    device->target = 0;
    for (int i = 0; i < count; i++)
        if (archs[i] <= newest && archs[i] > device->target)
            device->target = archs[i];
    if (device->target < SGB_OLDEST_ARCH)
        return sgb_fail(SGB_ERR_UNSUPPORTED_ARCH, "%s compiles for nothing from sm_%d to sm_%d", nvrtc->path,
                        SGB_OLDEST_ARCH, newest);
    device->every_variant = options->flags & SGB_ENGINE_EVERY_VARIANT;
    device->specialized = options->flags & SGB_ENGINE_SPECIALIZED;
    device->ptx = device->ptx || (options->flags & SGB_ENGINE_PTX) || device->target != device->arch;
    // A kernel compiled for an older GPU would not wait for the one before it.
    device->pdl = device->pdl && device->target >= 90 && !(options->flags & SGB_ENGINE_NO_PDL);
    return SGB_OK;
}

// The number that stands before `label` in the assembler's report.
static int32_t number_before(const char *log, const char *label) {
    const char *at = strstr(log, label);
    if (!at)
        return 0;
    while (at > log && at[-1] >= '0' && at[-1] <= '9')
        at--;
    return (int32_t)strtol(at, NULL, 10);
}

typedef int GetSize(NvrtcProgram *program, size_t *size);
typedef int GetBytes(NvrtcProgram *program, char *bytes);

static int32_t fetch(NvrtcProgram *program, const char *what, GetSize *get_size, GetBytes *get, char **bytes,
                     size_t *size) {
    SGB_TRY(sgb_nvrtc_status(what, get_size(program, size)));
    *bytes = sgb_allocate(*size + 1, 1);
    return *bytes ? sgb_nvrtc_status(what, get(program, *bytes)) : SGB_ERR_NO_MEMORY;
}

static int cancels(void *watch, void *unused) {
    (void)unused;
    return ((SgbWatch *)watch)->stopped;
}

static int32_t compile(Build *build, const SgbKernelSpec *spec, const char *source, SgbImage *image) {
    const SgbNvrtc *nvrtc = &build->compiler->nvrtc;
    NvrtcProgram *program = NULL;
    char *log = NULL;
    size_t log_size = 0;
    SGB_TRY(SGB_NVRTC(nvrtc, nvrtcCreateProgram, &program, source, spec->info.name, sgb_source_count,
                      sgb_source_texts, sgb_source_names));
    if (sgb_watcher.watch && nvrtc->nvrtcSetFlowCallback)
        nvrtc->nvrtcSetFlowCallback(program, cancels, sgb_watcher.watch);
    const locale_t locale = uselocale((locale_t)0); // NVRTC before 12.6.2 leaves the thread in another one
    const int result = nvrtc->nvrtcCompileProgram(program, build->option_count, build->options);
    uselocale(locale);
    int32_t status = fetch(program, "nvrtcGetProgramLog", nvrtc->nvrtcGetProgramLogSize,
                           nvrtc->nvrtcGetProgramLog, &log, &log_size);
    if (status != SGB_OK)
        goto done;
    status = sgb_nvrtc_status("nvrtcCompileProgram", result);
    if (status != SGB_OK) {
        sgb_set_error("%s on %s with %s: %s", sgb_last_error(), spec->info.name, build->arch_option, log);
        goto done;
    }
    const char *loss = strstr(log, "Potential Performance Loss");
    if (loss) {
        pthread_mutex_lock(&build->lock);
        sgb_note(&build->compiler->log, "%s: %.*s", spec->info.name, (int)strcspn(loss, "\n"), loss);
        pthread_mutex_unlock(&build->lock);
    }
    const char *used = strstr(log, "Used "); // a note before it may speak of registers too
    image->registers = used ? number_before(used, " registers") : 0;
    image->spill_bytes =
        (int32_t)sgb_max(number_before(log, " bytes stack frame"), number_before(log, " bytes spill stores"));
    status = build->ptx ? fetch(program, "nvrtcGetPTX", nvrtc->nvrtcGetPTXSize, nvrtc->nvrtcGetPTX,
                                &image->code, &image->size)
                        : fetch(program, "nvrtcGetCUBIN", nvrtc->nvrtcGetCUBINSize, nvrtc->nvrtcGetCUBIN,
                                &image->code, &image->size);
done:
    free(log);
    nvrtc->nvrtcDestroyProgram(&program);
    return status;
}

typedef struct {
    char text[sizeof((SgbKernelSpec *)0)->defines + 256];
    SgbDigest key;
} Source;

static Source source_of(const Build *build, const SgbKernelSpec *spec) {
    Source source;
    snprintf(source.text, sizeof source.text, "#define SGB_KERNEL %s\n%s#include \"%s\"\n", spec->info.name,
             spec->defines, spec->file);
    SgbHash hash = build->common_key;
    sgb_hash_add_text(&hash, source.text);
    source.key = sgb_hash_finish(hash);
    return source;
}

static void report(Build *build, const char *name, int finished) {
    const SgbLog *log = &build->compiler->log;
    pthread_mutex_lock(&build->lock);
    build->done += finished;
    if (log->callback)
        log->callback(log->user, name, build->done, build->total);
    pthread_mutex_unlock(&build->lock);
}

static void read_one(void *context, int64_t index, int worker) {
    (void)worker;
    Build *build = context;
    const Source source = source_of(build, &build->specs[index]);
    if (sgb_cache_read(&build->cache, &source.key, &build->images[index]) && !build->compiler->on_demand)
        report(build, build->specs[index].info.name, 1);
}

static void compile_one(void *context, int64_t index, int worker) {
    (void)worker;
    Build *build = context;
    const SgbKernelSpec *spec = &build->specs[index];
    SgbImage *image = &build->images[index];
    if (build->status != SGB_OK || image->cached)
        return;
    const Source source = source_of(build, spec);
    int32_t status = compile(build, spec, source.text, image);
    const bool stored = status == SGB_OK && sgb_cache_write(&build->cache, &source.key, image);
    if (status == SGB_OK && !stored && build->compiler->must_cache && build->cache.folder >= 0)
        status =
            sgb_fail(SGB_ERR_IO, "kernels cannot be written to %s: %s", build->cache.path, strerror(errno));
    pthread_mutex_lock(&build->lock);
    build->stored += stored;
    build->unstored += status == SGB_OK && !stored;
    if (status != SGB_OK && build->status == SGB_OK) {
        build->status = status;
        snprintf(build->message, sizeof build->message, "%s", sgb_last_error());
    }
    pthread_mutex_unlock(&build->lock);
    if (status == SGB_OK)
        report(build, spec->info.name, 1);
}

// Gives how many kernels the cache lacked.
static int announce(Build *build, int count) {
    char names[512] = "";
    int missing = 0;
    for (int i = 0; i < count; i++) {
        const size_t used = strlen(names);
        if (!build->images[i].cached)
            snprintf(names + used, sizeof names - used, "%s%s", missing++ ? ", " : "",
                     build->specs[i].info.name);
    }
    if (missing && build->compiler->on_demand) {
        build->total = missing;
        report(build, names, 0);
    }
    return missing;
}

static SgbHash all_sources;

static void hash_sources(void) {
    all_sources = sgb_hash_start();
    for (int i = 0; i < sgb_source_count; i++) {
        sgb_hash_add_text(&all_sources, sgb_source_names[i]);
        sgb_hash_add_text(&all_sources, sgb_source_texts[i]);
    }
}

static void prepare(Build *build, const SgbDevice *device) {
    const int version = build->compiler->nvrtc.version;
    const SgbArchName target = sgb_target_name(device);
    snprintf(build->arch_option, sizeof build->arch_option, "-arch=%s", target.text);
    const char *const always[] = {build->arch_option, "-std=c++17", "--fmad=false", "-default-device",
                                  "--ptxas-options=-v"};
    memcpy(build->options, always, sizeof always);
    build->option_count = SGB_COUNT(always);
    if (version >= NVRTC_WITH_MINIMAL)
        build->options[build->option_count++] = "-minimal";
    if (version >= NVRTC_WITH_CACHE)
        build->options[build->option_count++] = "--no-cache";

    static pthread_once_t hashed = PTHREAD_ONCE_INIT;
    pthread_once(&hashed, hash_sources);
    build->common_key = all_sources;
    sgb_hash_add(&build->common_key, &version, sizeof version);
    for (int i = 0; i < build->option_count; i++)
        sgb_hash_add_text(&build->common_key, build->options[i]);
}

int32_t sgb_compile_kernels(const SgbCompiler *compiler, const SgbDevice *device, SgbKernelSpec *specs,
                            int count, SgbImage *images) {
    Build build = {.compiler = compiler,
                   .ptx = device->ptx,
                   .specs = specs,
                   .images = images,
                   .total = compiler->on_demand ? 0 : count,
                   .lock = PTHREAD_MUTEX_INITIALIZER};
    prepare(&build, device);
    sgb_cache_open(&build.cache, compiler->cache_dir, &compiler->log);
    if (compiler->must_cache && *build.cache.fault)
        return sgb_fail(SGB_ERR_IO, "kernels cannot be cached: %s", build.cache.fault);
    sgb_parallel_for(count, compiler->threads, read_one, &build);
    const int missing = announce(&build, count);
    sgb_watched_for(count, (int)sgb_min(compiler->threads, missing), compile_one, &build);
    for (int i = 0; i < count; i++) {
        specs[i].info.registers = images[i].registers;
        specs[i].info.spill_bytes = images[i].spill_bytes;
    }
    if (build.stored > 0)
        sgb_cache_trim(&build.cache, SGB_CACHE_LIMIT_BYTES);
    if (build.unstored > 0 && build.cache.folder >= 0)
        sgb_note(&compiler->log, "%d kernels could not be written to %s", build.unstored, build.cache.path);
    sgb_cache_close(&build.cache);
    SGB_TRY(sgb_interrupt_status());
    return build.status == SGB_OK ? SGB_OK : sgb_fail(build.status, "%s", build.message);
}

void sgb_free_images(SgbImage *images, int count) {
    for (int i = 0; images && i < count; i++)
        free(images[i].code);
    free(images);
}
