#include "runtime/lifetime.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "runtime/loading.h"

static int32_t start_cpu(SgbEngine *engine, const SgbEngineOptions *options) {
    if (options->context || options->stream)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "a CPU engine takes no context (0x%" PRIx64 ") and no stream (0x%" PRIx64 ")",
                        options->context, options->stream);
    if (options->architecture)
        return sgb_fail(SGB_ERR_INVALID_ARG, "a CPU engine takes no architecture (\"%s\")",
                        options->architecture);
    engine->arithmetic =
        options->device == SGB_DEVICE_CPU_AMPERE ? SGB_ARITHMETIC_AMPERE : SGB_ARITHMETIC_HOPPER;
    engine->fp8_arithmetic =
        options->device == SGB_DEVICE_CPU_BLACKWELL ? SGB_ARITHMETIC_BLACKWELL : engine->arithmetic;
    return sgb_find_cpu_path(options->force, &engine->cpu);
}

static int32_t start_compiler(SgbEngine *engine, const SgbNvrtc *stand_in, const SgbEngineOptions *options) {
    if (options->cache_dir) {
        const size_t size = strlen(options->cache_dir) + 1;
        engine->cache_dir = sgb_allocate(size, 1);
        if (!engine->cache_dir)
            return SGB_ERR_NO_MEMORY;
        memcpy(engine->cache_dir, options->cache_dir, size);
    }
    engine->compiler = (SgbCompiler){.cache_dir = engine->cache_dir,
                                     .threads = options->threads,
                                     .log = {options->log, options->log_user},
                                     .on_demand = engine->on_demand,
                                     .must_cache = options->flags & SGB_ENGINE_MUST_CACHE};
    const double start = sgb_seconds();
    if (stand_in)
        engine->compiler.nvrtc = *stand_in;
    else
        SGB_TRY(sgb_nvrtc_open(&engine->compiler.nvrtc, options->nvrtc_path, engine->context.driver_version));
    engine->state->load_seconds = sgb_seconds() - start;
    return sgb_choose_target(&engine->compiler, options, &engine->context.device);
}

static int32_t make_stream_and_scratch(SgbEngine *engine, const SgbEngineOptions *options) {
    const SgbDriver *driver = &engine->context.driver;
    engine->stream = options->stream;
    if (!engine->stream) {
        SGB_TRY(SGB_CU(driver, cuStreamCreate, &engine->stream, CU_STREAM_NON_BLOCKING));
        engine->owns_stream = true;
    }
    // The per-thread handle stands for many streams, which must not share scratch.
    if (options->scratch_bytes > 0 && engine->stream != SGB_STREAM_PER_THREAD) {
        SGB_TRY(SGB_CU(driver, cuMemAlloc, &engine->scratch.base, (size_t)options->scratch_bytes));
        engine->scratch.bytes = (uint64_t)options->scratch_bytes;
    }
    return SGB_OK;
}

static int32_t start_gpu(SgbEngine *engine, const SgbPlatform *platform, const SgbEngineOptions *options) {
    SgbContext *context = &engine->context;
    SgbVisit visit;
    if (platform->driver)
        context->driver = *platform->driver;
    else
        SGB_TRY(sgb_driver_open(&context->driver));
    SGB_TRY(sgb_context_open(context, options->device, options->context));
    engine->device = context->ordinal;
    engine->arithmetic = sgb_tensor_arithmetic(context->device.arch);
    SGB_TRY(start_compiler(engine, platform->nvrtc, options));
    engine->fp8_arithmetic = sgb_fp8_arithmetic(&context->device);
    SGB_TRY(sgb_read_engine_force(&context->device, options->force, engine->forces));
    SGB_TRY(sgb_start_kernels(engine));
    SGB_TRY(sgb_context_enter(context, true, &visit));
    return sgb_context_leave(context, &visit, make_stream_and_scratch(engine, options));
}

int32_t sgb_engine_create_on(const SgbPlatform *platform, const SgbEngineOptions *given, SgbEngine **out) {
    SgbEngineOptions options;
    SGB_REQUIRE(out);
    *out = NULL;
    SGB_TRY(sgb_read_options(given, &options));
    int32_t status = SGB_ERR_NO_MEMORY;
    SgbEngine *engine = sgb_allocate(1, sizeof *engine);
    if (!engine || !(engine->state = sgb_allocate(1, sizeof *engine->state)))
        goto failed;
    // A watch may run a Python signal handler, which may use the engine.
    engine->state->loading = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    pthread_mutex_init(&engine->state->scratch, NULL);
    engine->device = options.device;
    engine->threads = options.threads;
    engine->on_demand = options.flags & SGB_ENGINE_ON_DEMAND;
    status = options.device < 0 ? start_cpu(engine, &options) : start_gpu(engine, platform, &options);
    if (status == SGB_OK)
        status = sgb_engine_load(engine, options.families);
    if (status != SGB_OK)
        goto failed;
    *out = engine;
    return SGB_OK;
failed:
    sgb_engine_destroy(engine);
    return status;
}

int32_t sgb_engine_create_with(const SgbEngineOptions *options, SgbEngine **out) {
    return sgb_engine_create_on(&(SgbPlatform){0}, options, out);
}

int32_t sgb_engine_create(int32_t device, SgbEngine **out) {
    return sgb_engine_create_with(&(SgbEngineOptions){.size = sizeof(SgbEngineOptions), .device = device},
                                  out);
}

// Failures here have nobody to go to, and must not replace the message of a failed creation.
static void release_gpu(SgbEngine *engine) {
    SgbContext *context = &engine->context;
    char message[SGB_MESSAGE_BYTES];
    SgbVisit visit;
    memcpy(message, sgb_last_error(), strlen(sgb_last_error()) + 1);
    const SgbDriver *driver =
        engine->stream && sgb_context_enter(context, true, &visit) == SGB_OK ? &context->driver : NULL;
    if (driver)
        driver->cuStreamSynchronize(engine->stream);
    sgb_free_kernels(engine, driver);
    if (driver && engine->scratch.bytes)
        driver->cuMemFree(engine->scratch.base);
    if (driver && engine->owns_stream)
        driver->cuStreamDestroy(engine->stream);
    if (driver)
        sgb_context_leave(context, &visit, SGB_OK);
    sgb_context_close(context);
    sgb_set_error("%s", message);
}

void sgb_engine_destroy(SgbEngine *engine) {
    if (!engine)
        return;
    if (engine->state) {
        release_gpu(engine);
        pthread_mutex_destroy(&engine->state->loading);
        pthread_mutex_destroy(&engine->state->scratch);
    }
    free(engine->state);
    free(engine->cache_dir);
    free(engine);
}
