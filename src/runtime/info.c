// What an engine tells about itself.
#include <stdio.h>

#include "base/error.h"
#include "runtime/engine.h"

const char *sgb_version(void) {
    return SGB_VERSION;
}

uint64_t sgb_engine_stream(const SgbEngine *engine) {
    return engine ? engine->stream : 0;
}

SgbArchName sgb_engine_architecture(const SgbEngine *engine) {
    return engine->cpu ? (SgbArchName){"cpu"} : sgb_target_name(&engine->context.device);
}

bool sgb_engine_is_verified(const SgbEngine *engine) {
    return engine->cpu || sgb_arithmetic_is_verified(engine->context.device.arch);
}

int32_t sgb_engine_info(const SgbEngine *engine, SgbEngineInfo *info) {
    SGB_REQUIRE(engine);
    const SgbContext *context = &engine->context;
    const SgbArchName architecture = sgb_engine_architecture(engine);
    SgbEngineInfo ours = {.device = engine->device,
                          .compute_capability = context->device.arch,
                          .multiprocessors = engine->cpu ? engine->threads : context->device.multiprocessors,
                          .arithmetic = engine->arithmetic,
                          .fp8_arithmetic = engine->fp8_arithmetic,
                          .verified = sgb_engine_is_verified(engine),
                          .driver_version = context->driver_version,
                          .nvrtc_version = engine->compiler.nvrtc.version};
    if (engine->cpu)
        snprintf(ours.name, sizeof ours.name, "CPU (%s)", engine->cpu->name);
    else
        snprintf(ours.name, sizeof ours.name, "%s", context->name);
    snprintf(ours.architecture, sizeof ours.architecture, "%s", architecture.text);
    snprintf(ours.nvrtc_path, sizeof ours.nvrtc_path, "%s", engine->compiler.nvrtc.path);
    pthread_mutex_lock(&engine->state->loading);
    ours.families = engine->state->families;
    ours.load_seconds = engine->state->load_seconds;
    for (int i = 0; i < engine->state->slots; i++) {
        ours.kernels += engine->state->kernels[i].function != 0;
        ours.cached_kernels += engine->state->kernels[i].cached;
    }
    pthread_mutex_unlock(&engine->state->loading);
    return sgb_write_struct(info, &ours, sizeof ours, SGB_SIZE_THROUGH(SgbEngineInfo, load_seconds),
                            "SgbEngineInfo");
}

SgbKernelInfo sgb_describe_kernel(const SgbEngine *engine, SgbKernelId id) {
    const SgbLoadedKernel *kernel = sgb_loaded_kernel(engine, id);
    SgbKernelSpec spec;
    if (kernel->function)
        return kernel->info;
    sgb_ops[sgb_op_index(id.family)]->kernels->describe(&engine->context.device, id.slot, &spec);
    return spec.info;
}

int32_t sgb_engine_kernel(const SgbEngine *engine, int32_t index, SgbKernelInfo *info) {
    SGB_REQUIRE(engine);
    int32_t before = 0;
    for (int op = 0; op < SGB_OP_COUNT && !engine->cpu; op++)
        for (int slot = sgb_ops[op]->kernels->slots() - 1; slot >= 0; slot--) {
            const SgbLoadedKernel *kernel = sgb_loaded_kernel(engine, (SgbKernelId){1U << op, slot});
            if (kernel->function && before++ == index)
                return sgb_write_struct(info, &kernel->info, sizeof *info,
                                        SGB_SIZE_THROUGH(SgbKernelInfo, spill_bytes), "SgbKernelInfo");
        }
    return sgb_fail(SGB_ERR_INVALID_ARG, "index is %" PRId32 ", but the engine has %" PRId32 " kernels",
                    index, before);
}
