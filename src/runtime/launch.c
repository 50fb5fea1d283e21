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

int32_t sgb_call_begin(SgbCall *call, bool waits) {
    return sgb_context_enter_for(&call->engine->context, call->stream, waits, &call->visit);
}

int32_t sgb_call_borrow_scratch(SgbCall *call) {
    const SgbEngine *engine = call->engine;
    int capturing = 0;
    if (engine->scratch.bytes <= call->workspace.bytes || call->stream != engine->stream || call->visit.green)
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
    static const uint32_t ELEMENT_STEPS[SGB_MAX_MAP_RANK] = {1, 1, 1, 1, 1};
    const uint32_t width = map->rank > 1 ? map->box[0] * (uint32_t)map->element_bytes : 0;
    const int swizzle = width == 32 ? 1 : width == 64 ? 2 : width == 128 ? 3 : 0;
    const int type = map->element_bytes == 4   ? CU_TENSOR_FLOAT32
                     : map->element_bytes == 2 ? CU_TENSOR_UINT16
                                               : CU_TENSOR_UINT8;
    return SGB_CU(driver, cuTensorMapEncodeTiled, step->args + map->offset, type, (uint32_t)map->rank,
                  map->base, map->sizes, map->strides, map->box, ELEMENT_STEPS, 0, swizzle,
                  CU_TENSOR_PROMOTE_256B, 0);
}

int32_t sgb_launch_step(const SgbContext *context, CuHandle function, CuHandle stream, SgbStep *step) {
    for (int i = 0; i < step->map_count; i++)
        SGB_TRY(encode_map(&context->driver, &step->maps[i], step));
    CuLaunchAttribute attributes[2];
    CuLaunchConfig config = {{step->grid[0], step->grid[1], step->grid[2]},
                             {step->block[0], step->block[1], 1},
                             step->shared_bytes,
                             stream,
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

int32_t sgb_call_end(SgbCall *call, int32_t status) {
    if (call->holds_scratch)
        pthread_mutex_unlock(&call->engine->state->scratch);
    return sgb_context_leave(&call->engine->context, &call->visit, status);
}
