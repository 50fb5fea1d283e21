#include "jit/kernel_set.h"

#include <stdlib.h>

#include "base/error.h"

// Getting the function now matters: left to the first launch, lazy loading could wait for the GPU.
static int32_t load(const SgbContext *context, const SgbKernelSpec *spec, const SgbImage *image,
                    SgbLoadedKernel *kernel) {
    const SgbDriver *driver = &context->driver;
    CuHandle module = 0;
    SGB_TRY(SGB_CU(driver, cuModuleLoadData, &module, image->code));
    kernel->module = module;
    SGB_TRY(SGB_CU(driver, cuModuleGetFunction, &kernel->function, module, spec->info.name));
    return SGB_CU(driver, cuFuncSetAttribute, kernel->function, CU_FUNCTION_MAX_DYNAMIC_SHARED_BYTES,
                  context->device.shared_bytes);
}

int32_t sgb_kernel_set_load(SgbKernelSet *set, int slots, const SgbCompiler *compiler,
                            const SgbContext *context) {
    SgbImage *images = sgb_allocate((size_t)set->count, sizeof *images);
    set->by_slot = sgb_allocate((size_t)slots, sizeof *set->by_slot);
    int32_t status = images && set->by_slot
                         ? sgb_compile_kernels(compiler, &context->device, set->specs, set->count, images)
                         : SGB_ERR_NO_MEMORY;
    for (int i = 0; i < set->count && status == SGB_OK; i++) {
        const SgbKernelSpec *spec = &set->specs[i];
        set->cached += images[i].cached;
        status = load(context, spec, &images[i], &set->by_slot[spec->slot]);
        if (status != SGB_OK)
            sgb_set_error("%s (loading %s from NVRTC %d.%d)", sgb_last_error(), spec->info.name,
                          compiler->nvrtc.version / 1000, compiler->nvrtc.version % 1000 / 10);
    }
    sgb_free_images(images, set->count);
    return status;
}

void sgb_kernel_set_free(SgbKernelSet *set, const SgbDriver *driver) {
    for (int i = 0; driver && set->by_slot && i < set->count; i++) {
        const CuHandle module = set->by_slot[set->specs[i].slot].module;
        if (module)
            driver->cuModuleUnload(module);
    }
    free(set->by_slot);
    free(set->specs);
    *set = (SgbKernelSet){0};
}
