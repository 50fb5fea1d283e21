#include "runtime/loading.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/interrupt.h"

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

static SgbKernelSpec spec_of(const SgbEngine *engine, SgbKernelId id) {
    SgbKernelSpec spec;
    sgb_ops[sgb_op_index(id.family)]->kernels->describe(&engine->context.device, id.slot, &spec);
    return spec;
}

bool sgb_compile_ahead(const SgbEngine *engine, SgbKernelId id) {
    SgbLoadedKernel *kernel = sgb_loaded_kernel(engine, id);
    SgbClaim unclaimed = SGB_UNCLAIMED;
    if (!atomic_compare_exchange_strong(&kernel->claim, &unclaimed, SGB_COMPILING_AHEAD))
        return false;
    SgbKernelSpec spec = spec_of(engine, id);
    SgbCompiler quiet = engine->compiler;
    quiet.log = (SgbLog){0};
    const bool compiled =
        sgb_compile_kernels(&quiet, &engine->context.device, &spec, 1, &kernel->image) == SGB_OK;
    kernel->claim = compiled ? SGB_COMPILED_AHEAD : SGB_FOR_A_CALL;
    return compiled;
}

static int32_t compile_now(const SgbEngine *engine, SgbKernelSpec *specs, int count) {
    SgbImage *images = count ? sgb_allocate((size_t)count, sizeof *images) : NULL;
    if (!images)
        return count ? SGB_ERR_NO_MEMORY : SGB_OK;
    int32_t status = sgb_compile_kernels(&engine->compiler, &engine->context.device, specs, count, images);
    status = status == SGB_OK ? load_all(engine, specs, images, count) : status;
    sgb_free_images(images, count);
    return status;
}

static int32_t await_kernel(const SgbEngine *engine, const SgbKernelSpec *spec) {
    const SgbLog *log = &engine->compiler.log;
    const SgbLoadedKernel *kernel = place_of(engine, spec);
    if (kernel->claim != SGB_COMPILING_AHEAD)
        return SGB_OK;
    if (log->callback)
        log->callback(log->user, spec->info.name, 0, 1);
    while (kernel->claim == SGB_COMPILING_AHEAD && !sgb_interrupted())
        usleep(1000);
    SGB_TRY(sgb_interrupt_status());
    if (log->callback)
        log->callback(log->user, spec->info.name, 1, 1);
    return SGB_OK;
}

static int32_t load_from_ahead(const SgbEngine *engine, SgbKernelSpec *spec) {
    SgbLoadedKernel *kernel = place_of(engine, spec);
    SGB_TRY(await_kernel(engine, spec));
    if (kernel->function) // a signal handler has needed it meanwhile
        return SGB_OK;
    if (kernel->claim != SGB_COMPILED_AHEAD)
        return compile_now(engine, spec, 1);
    spec->info.registers = kernel->image.registers;
    spec->info.spill_bytes = kernel->image.spill_bytes;
    SGB_TRY(load_all(engine, spec, &kernel->image, 1));
    free(kernel->image.code);
    kernel->image.code = NULL;
    return SGB_OK;
}

static bool claim_for_call(SgbLoadedKernel *kernel) {
    SgbClaim claim = SGB_UNCLAIMED;
    return atomic_compare_exchange_strong(&kernel->claim, &claim, SGB_FOR_A_CALL) || claim == SGB_FOR_A_CALL;
}

// Frees the specs.
static int32_t compile_and_load(const SgbEngine *engine, SgbKernelSpec *specs, int listed) {
    int own = 0, count = 0; // the missing kernels move to the front, with those that this call compiles first
    pthread_mutex_lock(&engine->state->loading);
    const double start = sgb_seconds();
    for (int i = 0; i < listed; i++) {
        const SgbKernelSpec spec = specs[i];
        if (place_of(engine, &spec)->function)
            continue;
        specs[count++] = spec;
        if (claim_for_call(place_of(engine, &spec))) {
            specs[count - 1] = specs[own];
            specs[own++] = spec;
        }
    }
    int32_t status = compile_now(engine, specs, own);
    for (int i = own; i < count && status == SGB_OK; i++)
        status = load_from_ahead(engine, &specs[i]);
    engine->state->load_seconds += count ? sgb_seconds() - start : 0;
    pthread_mutex_unlock(&engine->state->loading);
    free(specs);
    return status;
}

static bool are_loaded(const SgbEngine *engine, const SgbKernelId *kernels, int count) {
    for (int i = 0; i < count; i++)
        if (!sgb_loaded_kernel(engine, kernels[i])->function)
            return false;
    return true;
}

int32_t sgb_load_kernels(const SgbEngine *engine, const SgbKernelId *kernels, int count) {
    if (are_loaded(engine, kernels, count))
        return SGB_OK;
    SgbKernelSpec *specs = sgb_allocate((size_t)count, sizeof *specs);
    int distinct = 0;
    if (!specs)
        return SGB_ERR_NO_MEMORY;
    for (const SgbKernelId *id = kernels; id < kernels + count; id++)
        if (sgb_find_kernel(kernels, count, *id) == id - kernels)
            specs[distinct++] = spec_of(engine, *id);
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
    for (int i = 0; i < state->slots; i++) {
        if (driver && state->kernels[i].module)
            driver->cuModuleUnload(state->kernels[i].module);
        free(state->kernels[i].image.code);
    }
    free(state->kernels);
}
