#include "support/fake_cuda.h"

#include <stdio.h>

#include "runtime/lifetime.h"

// NOLINTBEGIN(readability-non-const-parameter): the signatures are the driver's

enum { INJECTED_ERROR = 999, NAMES = 1024, DEEPEST_STACK = 4 };

FakeCuda fake;
_Thread_local CuHandle fake_context;
_Thread_local int fake_capture_mode;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local CuHandle stack[DEEPEST_STACK];
static _Thread_local int depth;
static char names[NAMES][96]; // of functions, by handle
static unsigned next_name;

void fake_reset(int arch) {
    fake =
        (FakeCuda){.arch = arch, .driver_version = 13000, .nvrtc_version = 13000, .newest_nvrtc_arch = 121};
}

bool fake_fails(const char *name) {
    pthread_mutex_lock(&lock);
    const bool fails = ++fake.calls == fake.failing_call;
    if (fails)
        fake.failed = name;
    pthread_mutex_unlock(&lock);
    return fails;
}

#define RESULT (fake_fails(__func__) ? INJECTED_ERROR : 0)

static void require(bool rule, const char *call) {
    pthread_mutex_lock(&lock);
    if (!rule && !fake.misuse)
        fake.misuse = call;
    pthread_mutex_unlock(&lock);
}

static void count(int *counter, int change) {
    pthread_mutex_lock(&lock);
    *counter += change;
    pthread_mutex_unlock(&lock);
}

// While any thread captures a graph, a thread must relax its own mode before it allocates or waits.
static void slow_call(const char *call) {
    require(fake_context && fake_capture_mode == CU_CAPTURE_MODE_RELAXED, call);
    count(&fake.slow_calls, 1);
}

static int create(const char *call, int *alive, uint64_t *handle, uint64_t value) {
    if (fake_fails(call))
        return INJECTED_ERROR;
    count(alive, 1);
    *handle = value;
    return 0;
}

// A release takes effect even when it reports a failure, since a caller could do nothing more.
static int release(const char *call, int *alive, uint64_t handle) {
    require(handle != 0, call);
    count(alive, -1);
    return fake_fails(call) ? INJECTED_ERROR : 0;
}

static int cuInit(unsigned flags) {
    require(flags == 0, __func__);
    return RESULT;
}

static int cuGetErrorName(int result, const char **name) {
    *name = result == INJECTED_ERROR ? "CUDA_ERROR_UNKNOWN" : NULL;
    return 0;
}

static int cuGetErrorString(int result, const char **text) {
    return cuGetErrorName(result, text);
}

static int cuDriverGetVersion(int *version) {
    *version = fake.driver_version;
    return RESULT;
}

static int cuDeviceGetCount(int *number) {
    *number = 2;
    return RESULT;
}

static int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return RESULT;
}

static int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "Fake GPU %d", device);
    return RESULT;
}

static int cuDeviceGetAttribute(int *value, int attribute, int device) {
    const SgbDevice typical = sgb_typical_device(fake.arch);
    require(device == 0 || device == 1, __func__);
    *value = attribute == CU_DEVICE_CAPABILITY_MAJOR      ? fake.arch / 10
             : attribute == CU_DEVICE_CAPABILITY_MINOR    ? fake.arch % 10
             : attribute == CU_DEVICE_MULTIPROCESSORS     ? typical.multiprocessors
             : attribute == CU_DEVICE_SHARED_BYTES_OPT_IN ? typical.shared_bytes
                                                          : 0;
    return RESULT;
}

static int cuDevicePrimaryCtxRetain(CuHandle *context, int device) {
    return create(__func__, &fake.contexts, context, FAKE_PRIMARY_CONTEXT + (uint64_t)device);
}

static int cuDevicePrimaryCtxRelease(int device) {
    return release(__func__, &fake.contexts, FAKE_PRIMARY_CONTEXT + (uint64_t)device);
}

static int cuCtxGetCurrent(CuHandle *context) {
    *context = fake_context;
    return RESULT;
}

static int cuCtxGetDevice(int *device) {
    require(fake_context, __func__);
    *device = 1;
    return RESULT;
}

static int cuCtxPushCurrent(CuHandle context) {
    if (fake_fails(__func__))
        return INJECTED_ERROR;
    stack[depth++ % DEEPEST_STACK] = fake_context;
    fake_context = context;
    return 0;
}

static int cuCtxPopCurrent(CuHandle *context) {
    require(depth > 0, __func__);
    *context = fake_context;
    fake_context = depth > 0 ? stack[--depth % DEEPEST_STACK] : 0;
    return RESULT;
}

static int cuStreamCreate(CuHandle *stream, unsigned flags) {
    require(fake_context && flags == CU_STREAM_NON_BLOCKING, __func__);
    return create(__func__, &fake.streams, stream, 0x5000);
}

static int cuStreamDestroy(CuHandle stream) {
    return release(__func__, &fake.streams, stream);
}

static int cuCtxSynchronize(void) {
    slow_call(__func__);
    return RESULT;
}

static int cuStreamSynchronize(CuHandle stream) {
    slow_call(__func__);
    require(stream != 0, __func__);
    return RESULT;
}

static int cuStreamIsCapturing(CuHandle stream, int *status) {
    *status = stream == fake.capturing_stream;
    return RESULT;
}

static int cuStreamGetGreenCtx(CuHandle stream, CuHandle *green) {
    require(fake_context && stream, __func__);
    *green = fake_context == FAKE_GREEN_CONTEXT;
    return RESULT;
}

static int cuThreadExchangeStreamCaptureMode(int *mode) {
    const int result = RESULT, before = fake_capture_mode;
    if (result == 0 || *mode != CU_CAPTURE_MODE_RELAXED) {
        fake_capture_mode = *mode;
        *mode = before;
    }
    return result;
}

static int cuModuleLoadData(CuHandle *module, const void *image) {
    slow_call(__func__);
    require(strncmp(image, "#define SGB_KERNEL ", 19) == 0, __func__);
    return create(__func__, &fake.modules, module, 1);
}

static int cuModuleUnload(CuHandle module) {
    slow_call(__func__);
    return release(__func__, &fake.modules, module);
}

static int cuModuleGetFunction(CuHandle *function, CuHandle module, const char *name) {
    require(module != 0, __func__);
    pthread_mutex_lock(&lock);
    unsigned index = 0;
    while (index < next_name && strcmp(names[index], name) != 0)
        index++;
    if (index == next_name)
        snprintf(names[next_name++ % NAMES], sizeof *names, "%s", name);
    pthread_mutex_unlock(&lock);
    *function = 1 + index;
    return RESULT;
}

static int cuFuncSetAttribute(CuHandle function, int attribute, int value) {
    require(function && attribute == CU_FUNCTION_MAX_DYNAMIC_SHARED_BYTES && value > 0, __func__);
    return RESULT;
}

static int cuLaunchKernelEx(const CuLaunchConfig *config, CuHandle function, void **arguments, void **extra) {
    require(fake_context && function && config->stream && !extra, __func__);
    if (fake_fails(__func__))
        return INJECTED_ERROR;
    pthread_mutex_lock(&lock);
    static pthread_t previous;
    fake.interrupted_pairs += fake.launch_count % 2 && !pthread_equal(previous, pthread_self());
    previous = pthread_self();
    FakeLaunch *launch = &fake.launches[fake.launch_count++ % FAKE_LAUNCHES_KEPT];
    *launch = (FakeLaunch){.config = *config, .context = fake_context, .cluster = 1};
    snprintf(launch->kernel, sizeof launch->kernel, "%s", names[(function - 1) % NAMES]);
    memcpy(launch->args, arguments[0], sizeof launch->args);
    for (unsigned i = 0; i < config->attribute_count; i++) {
        launch->pdl |= config->attributes[i].id == CU_LAUNCH_PDL;
        if (config->attributes[i].id == CU_LAUNCH_CLUSTER_SIZE)
            launch->cluster = config->attributes[i].value[0];
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

static int cuTensorMapEncodeTiled(void *map, int type, uint32_t rank, uint64_t base, const uint64_t *sizes,
                                  const uint64_t *strides, const uint32_t *box, const uint32_t *steps,
                                  int interleave, int swizzle, int promotion, int fill) {
    const uint32_t row_bytes = box[0] * (type == CU_TENSOR_FLOAT32 ? 4 : type == CU_TENSOR_UINT16 ? 2 : 1);
    require((uintptr_t)map % 64 == 0 && rank >= 1 && rank <= SGB_MAX_MAP_RANK && base % 16 == 0 &&
                (swizzle ? row_bytes == 16U << swizzle : row_bytes % 16 == 0) && swizzle <= 3 &&
                !interleave && promotion <= 3 && !fill,
            __func__);
    for (uint32_t i = 0; i < rank; i++)
        require(sizes[i] && box[i] >= 1 && box[i] <= 256 && steps[i] == 1 &&
                    (i == 0 || strides[i - 1] % 16 == 0),
                __func__);
    memcpy(map, &base, sizeof base);
    return RESULT;
}

static int cuMemAlloc(uint64_t *address, size_t bytes) {
    slow_call(__func__);
    if (bytes >> 36)
        return CU_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    const uint64_t fresh = fake.last_allocation =
        (fake.last_allocation ? fake.last_allocation : UINT64_C(1) << 52) + (UINT64_C(1) << 36);
    pthread_mutex_unlock(&lock);
    return create(__func__, &fake.allocations, address, fresh);
}

static int cuMemFree(uint64_t address) {
    slow_call(__func__);
    return release(__func__, &fake.allocations, address);
}

static int cuMemcpyHtoDAsync(uint64_t to, const void *from, size_t bytes, CuHandle stream) {
    require(fake_context && to && from && bytes && stream, __func__);
    return RESULT;
}

static int cuMemcpyDtoHAsync(void *to, uint64_t from, size_t bytes, CuHandle stream) {
    require(fake_context && to && from && bytes && stream, __func__);
    return RESULT;
}

// A program's "cubin" is its source.
struct NvrtcProgram {
    char source[1024];
};

static _Thread_local NvrtcProgram this_threads_program;
static const char LOG[] =
    "ptxas info: 0 bytes stack frame, 0 bytes spill stores\nptxas info: Used 40 registers";
static const int ARCHS[] = {75, 80, 86, 89, 90, 100, 120, 121};

static int nvrtcVersion(int *major, int *minor) {
    *major = fake.nvrtc_version / 1000;
    *minor = fake.nvrtc_version % 1000 / 10;
    return RESULT;
}

static int known_archs(void) {
    int known = 0;
    while (known < (int)SGB_COUNT(ARCHS) && ARCHS[known] <= fake.newest_nvrtc_arch)
        known++;
    return known;
}

static int nvrtcGetNumSupportedArchs(int *number) {
    *number = known_archs();
    return RESULT;
}

static int nvrtcGetSupportedArchs(int *archs) {
    memcpy(archs, ARCHS, (size_t)known_archs() * sizeof *archs);
    return RESULT;
}

static int nvrtcCreateProgram(NvrtcProgram **program, const char *source, const char *name, int header_count,
                              const char *const *headers, const char *const *header_names) {
    require(name && header_count > 0 && *headers[0] && *header_names[0], __func__);
    if (fake_fails(__func__))
        return INJECTED_ERROR;
    count(&fake.programs, 1);
    *program = &this_threads_program;
    snprintf((*program)->source, sizeof(*program)->source, "%s", source);
    return 0;
}

static int nvrtcDestroyProgram(NvrtcProgram **program) {
    return release(__func__, &fake.programs, (uintptr_t)*program);
}

static int nvrtcCompileProgram(NvrtcProgram *program, int option_count, const char *const *options) {
    bool unfused = false, uncached = false;
    for (int i = 0; i < option_count; i++) {
        unfused |= strcmp(options[i], "--fmad=false") == 0;
        uncached |= strcmp(options[i], "--no-cache") == 0;
    }
    require(program && unfused && uncached == (fake.nvrtc_version >= 12090), __func__);
    pthread_mutex_lock(&lock);
    fake.compilations++;
    snprintf(fake.arch_option, sizeof fake.arch_option, "%s", options[0]);
    pthread_mutex_unlock(&lock);
    if (fake.on_compile)
        fake.on_compile();
    return RESULT;
}

static int nvrtcGetProgramLogSize(NvrtcProgram *program, size_t *size) {
    *size = program ? sizeof LOG : 0;
    return RESULT;
}

static int nvrtcGetProgramLog(NvrtcProgram *program, char *log) {
    memcpy(log, LOG, program ? sizeof LOG : 0);
    return RESULT;
}

static int nvrtcGetCUBINSize(NvrtcProgram *program, size_t *size) {
    *size = strlen(program->source) + 1;
    return RESULT;
}

static int nvrtcGetCUBIN(NvrtcProgram *program, char *cubin) {
    memcpy(cubin, program->source, strlen(program->source) + 1);
    return RESULT;
}

#define nvrtcGetPTXSize nvrtcGetCUBINSize
#define nvrtcGetPTX nvrtcGetCUBIN
#define FAKE(name, parameters) name,

// NOLINTEND(readability-non-const-parameter)

SgbNvrtc fake_nvrtc(void) {
    return (SgbNvrtc){SGB_NVRTC_FUNCTIONS(FAKE) fake.nvrtc_version, "the fake NVRTC"};
}

int32_t fake_engine(SgbEngineOptions options, SgbEngine **engine) {
    const SgbDriver driver = {SGB_DRIVER_FUNCTIONS(FAKE) fake.driver_version >= 12040 ? cuStreamGetGreenCtx
                                                                                      : NULL};
    const SgbNvrtc nvrtc = fake_nvrtc();
    options.size = sizeof options;
    options.cache_dir = options.cache_dir ? options.cache_dir : "";
    return sgb_engine_create_on(&(SgbPlatform){&driver, &nvrtc}, &options, engine);
}

void assert_fake_is_clean(void) {
    assert_string_equal(fake.misuse ? fake.misuse : "", "");
    const int alive[] = {fake.contexts, fake.streams, fake.modules,     fake.allocations,
                         fake.programs, depth,        fake_capture_mode};
    for (size_t i = 0; i < SGB_COUNT(alive); i++)
        if (alive[i] != 0)
            fail_msg("counter %zu is %d after %s failed", i, alive[i], fake.failed ? fake.failed : "nothing");
}

SgbGemm fake_gemm(int64_t m, int64_t k, int64_t n, int dtype) {
    const uint64_t apart = UINT64_C(1) << 44;
    return (SgbGemm){apart, 2 * apart, 3 * apart, 0, m, k, n, dtype, 0};
}
