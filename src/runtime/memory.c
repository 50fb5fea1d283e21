// The memory helpers, and waiting for the engine's stream.
#include <stdlib.h>

#include "base/error.h"
#include "runtime/engine.h"

enum { ALIGNMENT = 256 };

static int32_t synchronize(const SgbEngine *engine, bool every_stream) {
    SgbVisit visit;
    SGB_REQUIRE(engine);
    if (engine->cpu)
        return SGB_OK;
    const SgbDriver *driver = &engine->context.driver;
    SGB_TRY(sgb_context_enter_for(&engine->context, every_stream ? 0 : engine->stream, true, &visit));
    return sgb_context_leave(&engine->context, &visit,
                             every_stream
                                 ? sgb_driver_status(driver, "cuCtxSynchronize", driver->cuCtxSynchronize())
                                 : SGB_CU(driver, cuStreamSynchronize, engine->stream));
}

int32_t sgb_engine_synchronize(const SgbEngine *engine) {
    return synchronize(engine, false);
}

int32_t sgb_context_synchronize(const SgbEngine *engine) {
    return synchronize(engine, true);
}

int32_t sgb_alloc(const SgbEngine *engine, uint64_t bytes, uint64_t *address) {
    SgbVisit visit;
    SGB_REQUIRE(address);
    *address = 0;
    SGB_REQUIRE(engine);
    if (bytes == 0)
        return SGB_OK;
    if (bytes > PTRDIFF_MAX)
        return sgb_fail(SGB_ERR_NO_MEMORY, "no device has %" PRIu64 " bytes", bytes);
    if (engine->cpu) {
        void *memory = NULL;
        if (posix_memalign(&memory, ALIGNMENT, bytes) != 0)
            return sgb_fail(SGB_ERR_NO_MEMORY, "out of host memory for %" PRIu64 " bytes", bytes);
        *address = (uintptr_t)memory;
        return SGB_OK;
    }
    const SgbDriver *driver = &engine->context.driver;
    uint64_t allocated = 0;
    SGB_TRY(sgb_context_enter(&engine->context, true, &visit));
    const int32_t allocating = SGB_CU(driver, cuMemAlloc, &allocated, bytes);
    const int32_t status = sgb_context_leave(&engine->context, &visit, allocating);
    if (status != SGB_OK && allocating == SGB_OK)
        sgb_free(engine, allocated);
    if (status != SGB_OK)
        return sgb_fail(status, "%s (allocating %" PRIu64 " bytes)", sgb_last_error(), bytes);
    *address = allocated;
    return SGB_OK;
}

int32_t sgb_free(const SgbEngine *engine, uint64_t address) {
    SgbVisit visit;
    SGB_REQUIRE(engine);
    if (engine->cpu)
        free(sgb_pointer(address));
    if (engine->cpu || !address)
        return SGB_OK;
    SGB_TRY(sgb_context_enter(&engine->context, true, &visit));
    return sgb_context_leave(&engine->context, &visit, SGB_CU(&engine->context.driver, cuMemFree, address));
}

static int32_t copy(const SgbEngine *engine, uint64_t to, uint64_t from, uint64_t bytes, bool uploads) {
    SgbVisit visit;
    SGB_REQUIRE(engine);
    if (bytes == 0)
        return SGB_OK;
    SGB_REQUIRE(to);
    SGB_REQUIRE(from);
    if (engine->cpu) {
        memmove(sgb_pointer(to), sgb_pointer(from), bytes);
        return SGB_OK;
    }
    const SgbDriver *driver = &engine->context.driver;
    SGB_TRY(sgb_context_enter_for(&engine->context, engine->stream, true, &visit));
    int32_t status = uploads
                         ? SGB_CU(driver, cuMemcpyHtoDAsync, to, sgb_pointer(from), bytes, engine->stream)
                         : SGB_CU(driver, cuMemcpyDtoHAsync, sgb_pointer(to), from, bytes, engine->stream);
    if (status == SGB_OK)
        status = SGB_CU(driver, cuStreamSynchronize, engine->stream);
    return sgb_context_leave(&engine->context, &visit, status);
}

int32_t sgb_upload(const SgbEngine *engine, uint64_t to, const void *from, uint64_t bytes) {
    return copy(engine, to, (uintptr_t)from, bytes, true);
}

int32_t sgb_download(const SgbEngine *engine, void *to, uint64_t from, uint64_t bytes) {
    return copy(engine, (uintptr_t)to, from, bytes, false);
}
