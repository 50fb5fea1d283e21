#include "cuda/context.h"

#include <pthread.h>

#include "base/error.h"
#include "sgemm_bi/engine.h"

// From this version, graphs can capture a launch with PDL.
enum { PDL_DRIVER = 12030 };

static bool forked_after_use;

static void note_fork(void) {
    forked_after_use = true;
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, note_fork);
}

// The driver's state does not survive a fork, and some of its calls would hang.
static int32_t refuse_after_fork(void) {
    if (forked_after_use)
        return sgb_fail(SGB_ERR_CUDA,
                        "this process was forked after its parent started CUDA, so it cannot use a GPU: "
                        "fork before creating an engine, or start the child with exec");
    return SGB_OK;
}

static int32_t describe_device(SgbContext *context) {
    const SgbDriver *driver = &context->driver;
    SgbDevice *device = &context->device;
    int major = 0, minor = 0, clock = 0, memory_clock = 0, bus_bits = 0;
    const struct {
        int *value, attribute;
    } wanted[] = {{&major, CU_DEVICE_CAPABILITY_MAJOR},
                  {&minor, CU_DEVICE_CAPABILITY_MINOR},
                  {&device->multiprocessors, CU_DEVICE_MULTIPROCESSORS},
                  {&device->shared_bytes, CU_DEVICE_SHARED_BYTES_OPT_IN},
                  {&clock, CU_DEVICE_CLOCK_KHZ},
                  {&memory_clock, CU_DEVICE_MEMORY_CLOCK_KHZ},
                  {&bus_bits, CU_DEVICE_MEMORY_BUS_BITS}};
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        SGB_TRY(SGB_CU(driver, cuDeviceGetAttribute, wanted[i].value, wanted[i].attribute, context->ordinal));
    SGB_TRY(SGB_CU(driver, cuDeviceGetName, context->name, (int)sizeof context->name, context->ordinal));
    device->arch = device->target = 10 * major + minor;
    device->pdl = device->arch >= 90 && context->driver_version >= PDL_DRIVER;
    device->bytes_per_cycle = clock > 0 && memory_clock > 0 && bus_bits > 0
                                  ? 0.25 * memory_clock * bus_bits / clock
                                  : sgb_typical_device(device->arch).bytes_per_cycle;
    if (device->arch < SGB_OLDEST_ARCH)
        return sgb_fail(SGB_ERR_UNSUPPORTED_ARCH, "%s is sm_%d, and sm_%d (Ampere) or newer is needed",
                        context->name, device->arch, SGB_OLDEST_ARCH);
    return SGB_OK;
}

static int32_t find_device(SgbContext *context, int ordinal) {
    const SgbDriver *driver = &context->driver;
    if (context->handle) {
        SgbVisit visit;
        SGB_TRY(sgb_context_enter(context, false, &visit));
        return sgb_context_leave(context, &visit, SGB_CU(driver, cuCtxGetDevice, &context->ordinal));
    }
    int count = 0;
    SGB_TRY(SGB_CU(driver, cuDeviceGetCount, &count));
    if (ordinal >= count)
        return sgb_fail(SGB_ERR_INVALID_ARG, "device is %d, but the number of GPUs is %d", ordinal, count);
    return SGB_CU(driver, cuDeviceGet, &context->ordinal, ordinal);
}

int32_t sgb_context_open(SgbContext *context, int ordinal, CuHandle callers) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const SgbDriver *driver = &context->driver;
    SGB_TRY(refuse_after_fork());
    pthread_once(&once, watch_forks);
    SGB_TRY(SGB_CU(driver, cuInit, 0));
    SGB_TRY(SGB_CU(driver, cuDriverGetVersion, &context->driver_version));
    context->handle = callers;
    SGB_TRY(find_device(context, ordinal));
    SGB_TRY(describe_device(context));
    if (!callers) {
        SGB_TRY(SGB_CU(driver, cuDevicePrimaryCtxRetain, &context->handle, context->ordinal));
        context->retained = true;
    }
    return SGB_OK;
}

void sgb_context_close(SgbContext *context) {
    if (context->retained && !forked_after_use)
        context->driver.cuDevicePrimaryCtxRelease(context->ordinal);
    context->retained = false;
}

// A context must be current.
static int32_t find_green(const SgbContext *context, CuHandle stream, bool *is_ours) {
    const SgbDriver *driver = &context->driver;
    CuHandle green = 0;
    int ordinal = -1;
    if (context->retained && driver->cuStreamGetGreenCtx &&
        (stream == SGB_STREAM_LEGACY || stream == SGB_STREAM_PER_THREAD))
        SGB_TRY(SGB_CU(driver, cuStreamGetGreenCtx, stream, &green));
    if (green)
        SGB_TRY(SGB_CU(driver, cuCtxGetDevice, &ordinal));
    *is_ours = ordinal == context->ordinal;
    return SGB_OK;
}

int32_t sgb_context_enter(const SgbContext *context, bool allocates, SgbVisit *visit) {
    return sgb_context_enter_for(context, 0, allocates, visit);
}

int32_t sgb_context_enter_for(const SgbContext *context, CuHandle stream, bool allocates, SgbVisit *visit) {
    const SgbDriver *driver = &context->driver;
    CuHandle current = 0;
    *visit = (SgbVisit){.capture_mode = CU_CAPTURE_MODE_RELAXED};
    SGB_TRY(refuse_after_fork());
    SGB_TRY(SGB_CU(driver, cuCtxGetCurrent, &current));
    if (current && current != context->handle)
        SGB_TRY(find_green(context, stream, &visit->green));
    if (current != context->handle && !visit->green) {
        SGB_TRY(SGB_CU(driver, cuCtxPushCurrent, context->handle));
        visit->pushed = true;
    }
    if (allocates) {
        const int32_t status = SGB_CU(driver, cuThreadExchangeStreamCaptureMode, &visit->capture_mode);
        if (status != SGB_OK)
            return sgb_context_leave(context, visit, status);
        visit->relaxed = true;
    }
    return SGB_OK;
}

int32_t sgb_context_leave(const SgbContext *context, SgbVisit *visit, int32_t status) {
    const SgbDriver *driver = &context->driver;
    CuHandle popped;
    const int restoring =
        visit->relaxed ? driver->cuThreadExchangeStreamCaptureMode(&visit->capture_mode) : 0;
    const int popping = visit->pushed ? driver->cuCtxPopCurrent(&popped) : 0;
    SGB_TRY(status);
    SGB_TRY(sgb_driver_status(driver, "cuThreadExchangeStreamCaptureMode", restoring));
    return sgb_driver_status(driver, "cuCtxPopCurrent", popping);
}
