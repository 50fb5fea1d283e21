#include "runtime/launch.h"

#include "base/error.h"

int32_t sgb_call_prepare(SgbCall *call, const SgbEngine *engine, const SgbLaunch *given) {
    SgbLaunch launch = {0};
    if (given)
        SGB_TRY(sgb_read_struct(&launch, sizeof launch, given, SGB_SIZE_THROUGH(SgbLaunch, workspace_bytes),
                                "SgbLaunch"));
    if (!launch.workspace && launch.workspace_bytes)
        return sgb_fail(SGB_ERR_INVALID_ARG, "workspace is NULL, but workspace_bytes is %" PRIu64,
                        launch.workspace_bytes);
    if (launch.workspace_bytes > INT64_MAX || launch.workspace + launch.workspace_bytes < launch.workspace)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "a workspace of %" PRIu64 " bytes at 0x%" PRIx64 " overflows the address space",
                        launch.workspace_bytes, launch.workspace);
    *call = (SgbCall){.engine = engine,
                      .stream = launch.stream ? launch.stream : engine->stream,
                      .workspace = {launch.workspace, launch.workspace_bytes}};
    return SGB_OK;
}

int32_t sgb_call_begin(SgbCall *call) {
    return sgb_context_enter(&call->engine->context, false, &call->visit);
}

int32_t sgb_call_want_workspace(SgbCall *call, uint64_t wanted) {
    const SgbEngine *engine = call->engine;
    int capturing = 0;
    if (wanted <= call->workspace.bytes || engine->scratch.bytes <= call->workspace.bytes ||
        call->stream != engine->stream)
        return SGB_OK;
    SGB_TRY(SGB_CU(&engine->context.driver, cuStreamIsCapturing, call->stream, &capturing));
    if (!capturing) {
        pthread_mutex_lock(&engine->state->scratch);
        call->holds_scratch = true;
        call->workspace = engine->scratch;
    }
    return SGB_OK;
}

static int32_t encode_map(const SgbDriver *driver, const SgbMapSpec *map, SgbStep *step) {
    const uint32_t box[3] = {map->box[0], map->box[1], 1}, element_steps[3] = {1, 1, 1};
    const uint32_t width = map->box[0] * (uint32_t)map->element_bytes;
    const int swizzle = width == 32 ? 1 : width == 64 ? 2 : width == 128 ? 3 : 0;
    return SGB_CU(driver, cuTensorMapEncodeTiled, step->args + map->offset,
                  map->element_bytes == 4 ? CU_TENSOR_FLOAT32 : CU_TENSOR_UINT16, 3, map->base, map->sizes,
                  map->strides, box, element_steps, 0, swizzle, CU_TENSOR_PROMOTE_256B, 0);
}

static int32_t launch(const SgbCall *call, CuHandle function, SgbStep *step) {
    const SgbContext *context = &call->engine->context;
    CuLaunchAttribute attributes[2];
    CuLaunchConfig config = {{step->grid[0], step->grid[1], step->grid[2]},
                             {step->block[0], step->block[1], 1},
                             step->shared_bytes,
                             call->stream,
                             attributes,
                             0};
    if (context->device.pdl)
        attributes[config.attribute_count++] = (CuLaunchAttribute){CU_LAUNCH_PDL, {1}};
    if (step->cluster > 1)
        attributes[config.attribute_count++] =
            (CuLaunchAttribute){CU_LAUNCH_CLUSTER_SIZE, {step->cluster, 1, 1}};
    void *arguments[] = {step->args};
    return SGB_CU(&context->driver, cuLaunchKernelEx, &config, function, arguments, NULL);
}

int32_t sgb_call_launch(const SgbCall *call, SgbFamilyIndex family, SgbStep *steps, int count) {
    const SgbLoadedKernel *kernels = call->engine->state->kernels[family].by_slot;
    // Everything that can be refused is done before anything is enqueued.
    for (SgbStep *step = steps; step < steps + count; step++)
        for (int i = 0; i < step->map_count; i++)
            SGB_TRY(encode_map(&call->engine->context.driver, &step->maps[i], step));
    for (SgbStep *step = steps; step < steps + count; step++)
        SGB_TRY(launch(call, kernels[step->slot].function, step));
    return SGB_OK;
}

int32_t sgb_call_end(SgbCall *call, int32_t status) {
    if (call->holds_scratch)
        pthread_mutex_unlock(&call->engine->state->scratch);
    return sgb_context_leave(&call->engine->context, &call->visit, status);
}
