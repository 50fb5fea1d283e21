#include "runtime/loading.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

int32_t sgb_start_kernels(SgbEngine *engine) {
    SgbEngineState *state = engine->state;
    int slots = 0;
    for (int i = 0; i < SGB_OP_COUNT; i++) {
        state->first_slots[i] = slots;
        slots += sgb_ops[i]->kernels->slots();
    }
    state->kernels = sgb_allocate((size_t)slots, sizeof *state->kernels);
    state->slots = state->kernels ? slots : 0;
    return state->kernels ? SGB_OK : SGB_ERR_NO_MEMORY;
}

static SgbLoadedKernel *place_of(const SgbEngine *engine, const SgbKernelSpec *spec) {
    return sgb_loaded_kernel(engine, (SgbKernelId){spec->info.family, spec->slot});
}

// Getting the function now matters: left to the first launch, lazy loading could wait for the GPU.
static int32_t load(const SgbEngine *engine, const SgbKernelSpec *spec, const SgbImage *image) {
    const SgbDriver *driver = &engine->context.driver;
    SgbLoadedKernel *kernel = place_of(engine, spec);
    CuHandle module = kernel->module, function = 0; // an attempt that failed may have left the module
    if (!module)
        SGB_TRY(SGB_CU(driver, cuModuleLoadData, &module, image->code));
    kernel->module = module;
    SGB_TRY(SGB_CU(driver, cuModuleGetFunction, &function, module, spec->info.name));
    SGB_TRY(SGB_CU(driver, cuFuncSetAttribute, function, CU_FUNCTION_MAX_DYNAMIC_SHARED_BYTES,
                   engine->context.device.shared_bytes));
    kernel->info = spec->info;
    kernel->cached = image->cached;
    kernel->function = function;
    return SGB_OK;
}

static int32_t load_all(const SgbEngine *engine, const SgbKernelSpec *specs, const SgbImage *images,
                        int count) {
    const int version = engine->compiler.nvrtc.version;
    SgbVisit visit;
    SGB_TRY(sgb_context_enter(&engine->context, true, &visit));
    int32_t status = SGB_OK;
    for (int i = 0; i < count && status == SGB_OK; i++) {
        status = load(engine, &specs[i], &images[i]);
        if (status != SGB_OK)
            sgb_set_error("%s (loading %s from NVRTC %d.%d)", sgb_last_error(), specs[i].info.name,
                          version / 1000, version % 1000 / 10);
    }
    return sgb_context_leave(&engine->context, &visit, status);
}

// Frees the specs.
static int32_t compile_and_load(const SgbEngine *engine, SgbKernelSpec *specs, int listed) {
    SgbImage *images = NULL;
    int count = 0;
    int32_t status = SGB_OK;
    pthread_mutex_lock(&engine->state->loading);
    const double start = sgb_seconds();
    for (int i = 0; i < listed; i++)
        if (!place_of(engine, &specs[i])->function)
            specs[count++] = specs[i];
    if (count > 0) {
        images = sgb_allocate((size_t)count, sizeof *images);
        status = images
                     ? sgb_compile_kernels(&engine->compiler, &engine->context.device, specs, count, images)
                     : SGB_ERR_NO_MEMORY;
        status = status == SGB_OK ? load_all(engine, specs, images, count) : status;
        engine->state->load_seconds += sgb_seconds() - start;
    }
    pthread_mutex_unlock(&engine->state->loading);
    sgb_free_images(images, count);
    free(specs);
    return status;
}

bool sgb_kernels_are_loaded(const SgbEngine *engine, const SgbKernelId *kernels, int count) {
    for (int i = 0; i < count; i++)
        if (!sgb_loaded_kernel(engine, kernels[i])->function)
            return false;
    return true;
}

int32_t sgb_load_kernels(const SgbEngine *engine, const SgbKernelId *kernels, int count) {
    if (sgb_kernels_are_loaded(engine, kernels, count))
        return SGB_OK;
    SgbKernelSpec *specs = sgb_allocate((size_t)count, sizeof *specs);
    int distinct = 0;
    if (!specs)
        return SGB_ERR_NO_MEMORY;
    for (const SgbKernelId *id = kernels; id < kernels + count; id++)
        if (sgb_find_kernel(kernels, count, *id) == id - kernels)
            sgb_ops[sgb_op_index(id->family)]->kernels->describe(&engine->context.device, id->slot,
                                                                 &specs[distinct++]);
    return compile_and_load(engine, specs, distinct);
}

int32_t sgb_engine_load(SgbEngine *engine, uint32_t families) {
    SgbKernelSpec *specs = NULL;
    int count = 0;
    SGB_REQUIRE(engine);
    SGB_TRY(sgb_check_families(families));
    families = sgb_with_needed_ops(families) & ~engine->state->families;
    if (families && !engine->cpu) {
        SGB_TRY(sgb_list_kernels(families, &engine->context.device, &specs, &count));
        SGB_TRY(compile_and_load(engine, specs, count));
    }
    engine->state->families |= families;
    return SGB_OK;
}

void sgb_free_kernels(SgbEngine *engine, const SgbDriver *driver) {
    const SgbEngineState *state = engine->state;
    for (int i = 0; driver && i < state->slots; i++)
        if (state->kernels[i].module)
            driver->cuModuleUnload(state->kernels[i].module);
    free(state->kernels);
}
