// sgemm_bi._native: the C interface for Python, on the stable ABI. _native.pyi describes the functions.
// Descriptors arrive as packed bytes, so nothing here knows any one operation.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/device.h"
#include "base/interrupt.h"
#include "base/parallel.h"
#include "cached_calls.h"
#include "cached_functions.h"
#include "cached_operators.h"
#include "gates.h"
#include "named_tensors.h"
#include "probes.h"
#include "runtime/loading.h"
#include "runtime/plan.h"
#include "sgb/cli.h"

static const char *const CAPSULE = "sgemm_bi.engine";

typedef struct {
    SgbWatch watch;
    SgbWatcher outer;
    PyThreadState *thread;
    PyObject *type, *value, *traceback; // what a signal handler raised
} Absence;

// Python runs signal handlers on the main thread alone.
static bool handler_raised(SgbWatch *watch) {
    Absence *absence = (Absence *)watch;
    if (syscall(SYS_gettid) != getpid())
        return false;
    PyEval_RestoreThread(absence->thread);
    if (PyErr_CheckSignals() != 0)
        PyErr_Fetch(&absence->type, &absence->value, &absence->traceback);
    PyEval_SaveThread();
    return absence->type != NULL;
}

// Runs a call of the library while other Python threads go on, until a signal handler raises an exception.
#define UNLOCKED(status, call)                                                                               \
    do {                                                                                                     \
        Absence absence = {{handler_raised}, sgb_watcher, PyEval_SaveThread()};                              \
        sgb_watcher = (SgbWatcher){&absence.watch, true};                                                    \
        (status) = (call);                                                                                   \
        sgb_watcher = absence.outer;                                                                         \
        PyEval_RestoreThread(absence.thread);                                                                \
        if (absence.type)                                                                                    \
            PyErr_Restore(absence.type, absence.value, absence.traceback);                                   \
    } while (0)

static PyObject *fail(int32_t status) {
    if (PyErr_Occurred())
        return NULL;
    PyObject *kind = status == SGB_ERR_INVALID_ARG || status == SGB_ERR_DTYPE ? PyExc_ValueError
                     : status == SGB_ERR_NO_MEMORY                            ? PyExc_MemoryError
                                                                              : PyExc_RuntimeError;
    return PyErr_Format(kind, "%s", sgb_last_error());
}

static PyObject *finish(int32_t status) {
    return status == SGB_OK ? Py_NewRef(Py_None) : fail(status);
}

static int to_engine(PyObject *capsule, void *engine) {
    *(SgbEngine **)engine = PyCapsule_GetPointer(capsule, CAPSULE);
    return *(SgbEngine **)engine != NULL;
}

// The "K" format would wrap a negative number round.
static int to_unsigned(PyObject *number, void *value) {
    *(uint64_t *)value = PyLong_AsUnsignedLongLong(number);
    return !PyErr_Occurred();
}

static int to_operation(PyObject *name, void *operation) {
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    const SgbOperation *found = *(const SgbOperation **)operation = text ? sgb_find_operation(text) : NULL;
    if (text && !found)
        PyErr_Format(PyExc_ValueError, "there is no operation %R", name);
    return found != NULL;
}

static int to_descriptor(PyObject *bytes, void *descriptor) {
    Py_ssize_t length = 0;
    uint64_t size = 0;
    if (PyBytes_AsStringAndSize(bytes, descriptor, &length) != 0)
        return 0;
    if ((size_t)length >= sizeof size)
        memcpy(&size, *(char **)descriptor, sizeof size);
    if (size && size == (uint64_t)length)
        return 1;
    PyErr_Format(PyExc_ValueError, "the descriptor has %zd bytes, but says %llu", length,
                 (unsigned long long)size);
    return 0;
}

static void destroy(PyObject *capsule) {
    sgb_forget_calls();
    sgb_engine_destroy(PyCapsule_GetPointer(capsule, CAPSULE));
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

// No exception can pass through the library, so an interrupt is left for the watch to find.
static void call_log(void *log, const char *message, int32_t done, int32_t total) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(log, "Nii", PyUnicode_DecodeFSDefault(message), done, total);
    if (!result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        PyErr_SetInterrupt();
    } else if (!result) {
        PyErr_WriteUnraisable(log);
    }
    Py_XDECREF(result);
    PyGILState_Release(state);
}

static PyObject *create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    SgbEngineOptions options = {.size = sizeof options,
                                .scratch_bytes = SGB_NO_SCRATCH,
                                .log = call_log,
                                .flags = SGB_ENGINE_ON_DEMAND | SGB_ENGINE_SPECIALIZED};
    SgbEngine *engine = NULL;
    PyObject *log = NULL;
    int32_t status = SGB_OK;
    if (!PyArg_ParseTuple(arguments, "iizO", &options.device, &options.threads, &options.nvrtc_path, &log))
        return NULL;
    options.log_user = log;
    UNLOCKED(status, sgb_engine_create_with(&options, &engine));
    if (status != SGB_OK)
        return fail(status);
    PyObject *capsule = PyCapsule_New(engine, CAPSULE, destroy);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(log));
    else
        sgb_engine_destroy(engine);
    return capsule;
}

static PyObject *info(PyObject *Py_UNUSED(module), PyObject *capsule) {
    SgbEngine *engine = NULL;
    SgbEngineInfo about = {.size = sizeof about};
    int32_t status = SGB_OK;
    if (!to_engine(capsule, &engine))
        return NULL;
    UNLOCKED(status, sgb_engine_info(engine, &about));
    if (status != SGB_OK)
        return fail(status);
    return Py_BuildValue("{ss ss ss ss sN si}", "name", about.name, "architecture", about.architecture,
                         "arithmetic", sgb_arithmetic_name(about.arithmetic), "fp8_arithmetic",
                         sgb_arithmetic_name(about.fp8_arithmetic), "verified",
                         PyBool_FromLong(about.verified), "kernels", about.kernels);
}

static PyObject *synchronize(PyObject *Py_UNUSED(module), PyObject *capsule) {
    SgbEngine *engine = NULL;
    int32_t status = SGB_OK;
    if (!to_engine(capsule, &engine))
        return NULL;
    UNLOCKED(status, sgb_context_synchronize(engine));
    return finish(status);
}

static PyObject *layer(PyObject *Py_UNUSED(module), PyObject *arguments) {
    SgbGemm gemm = {0};
    SgbProduct product = {.size = sizeof product};
    int operation = 0, tier = 0;
    long long m = 0, k = 0, n = 0;
    if (!PyArg_ParseTuple(arguments, "ii(O&O&O&O&)(LLL)i", &operation, &tier, to_unsigned, &gemm.out,
                          to_unsigned, &gemm.a, to_unsigned, &gemm.b, to_unsigned, &gemm.bias, &m, &k, &n,
                          &gemm.dtype))
        return NULL;
    gemm.m = m;
    gemm.k = k;
    gemm.n = n;
    const int32_t status = sgb_layer_product(operation, tier, &gemm, &product);
    return status == SGB_OK ? PyBytes_FromStringAndSize((const char *)&product, sizeof product)
                            : fail(status);
}

// Gives what owns the workspace, or NULL with an exception.
static PyObject *find_workspace(const SgbPlan *plan, PyObject *allocate, SgbLaunch *launch) {
    SgbPlanInfo about = {.size = sizeof about};
    PyObject *owner = NULL;
    if (allocate == Py_None || sgb_plan_info(plan, &about) != SGB_OK || about.workspace_bytes == 0)
        return Py_NewRef(Py_None);
    PyObject *found = PyObject_CallFunction(allocate, "K", (unsigned long long)about.workspace_bytes);
    if (found && !PyArg_ParseTuple(found, "OO&O&", &owner, to_unsigned, &launch->workspace, to_unsigned,
                                   &launch->workspace_bytes))
        Py_CLEAR(found);
    return found;
}

static PyObject *unclaimed_kernels(PyObject *Py_UNUSED(module), PyObject *arguments) {
    SgbEngine *engine = NULL;
    const SgbOperation *operation = NULL;
    char *descriptor = NULL;
    SgbPlan plan;
    SgbRehearsal seen;
    if (!PyArg_ParseTuple(arguments, "O&(O&O&)", to_engine, &engine, to_operation, &operation, to_descriptor,
                          &descriptor))
        return NULL;
    int32_t status = sgb_plan_prepare(&plan, operation, engine, descriptor);
    status = status == SGB_OK ? sgb_plan_rehearse(&plan, &plan.choice, &seen) : status;
    if (status != SGB_OK)
        return fail(status);
    PyObject *list = PyList_New(0);
    for (const SgbKernelId *id = seen.kernels; list && id < seen.kernels + seen.count; id++) {
        if (sgb_loaded_kernel(engine, *id)->claim != SGB_UNCLAIMED)
            continue;
        const SgbKernelInfo about = sgb_describe_kernel(engine, *id);
        PyObject *kernel = Py_BuildValue("sIi", about.name, id->family, id->slot);
        if (!kernel || PyList_Append(list, kernel) != 0)
            Py_CLEAR(list);
        Py_XDECREF(kernel);
    }
    return list;
}

static PyObject *compile_ahead(PyObject *Py_UNUSED(module), PyObject *arguments) {
    SgbEngine *engine = NULL;
    SgbKernelId id;
    const char *name = NULL;
    bool compiled = false;
    if (!PyArg_ParseTuple(arguments, "O&(sIi)", to_engine, &engine, &name, &id.family, &id.slot))
        return NULL;
    UNLOCKED(compiled, sgb_compile_ahead(engine, id));
    return PyErr_Occurred() ? NULL : PyBool_FromLong(compiled);
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    SgbEngine *engine = NULL;
    const SgbOperation *operation = NULL;
    char *descriptor = NULL;
    PyObject *allocate = NULL;
    SgbLaunch launch = {.size = sizeof launch};
    SgbPlan *plan = NULL;
    uint64_t pool = 0;
    if (!PyArg_ParseTuple(arguments, "O&(O&O&)O&O|O&", to_engine, &engine, to_operation, &operation,
                          to_descriptor, &descriptor, to_unsigned, &launch.stream, &allocate, to_unsigned,
                          &pool))
        return NULL;
    SgbPool *const threads = (SgbPool *)(uintptr_t)pool; // NOLINT(performance-no-int-to-ptr)
    launch.stream = launch.stream ? launch.stream : SGB_STREAM_LEGACY;
    int32_t status = sgb_operation_plan(operation, engine, descriptor, &plan);
    if (status != SGB_OK)
        return fail(status);
    PyObject *workspace = find_workspace(plan, allocate, &launch), *result = NULL;
    if (workspace) {
        SgbPool *const outer = sgb_pool; // of the call that a signal handler interrupted
        sgb_pool = threads;
        UNLOCKED(status, sgb_plan_run(plan, &launch));
        sgb_pool = outer;
        result = finish(status);
        Py_DECREF(workspace);
    }
    sgb_note_launch(plan, threads);
    return result;
}

static PyObject *sgb(PyObject *Py_UNUSED(module), PyObject *arguments) {
    static char name[] = "sgb";
    const Py_ssize_t count = PyTuple_Size(arguments);
    char **argv = PyMem_Calloc((size_t)count + 2, sizeof *argv);
    int status = 0;
    if (!argv)
        return PyErr_NoMemory();
    argv[0] = program_invocation_short_name = name;
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        argv[i + 1] = PyBytes_AsString(PyTuple_GetItem(arguments, i));
    if (!PyErr_Occurred())
        status = sgb_main((int)count + 1, argv);
    PyMem_Free(argv);
    return PyErr_Occurred() ? NULL : PyLong_FromLong(status);
}

static PyObject *gated_kernel(PyObject *Py_UNUSED(module), PyObject *arguments) {
    uint64_t functor = 0, python = 0, stock = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", to_unsigned, &functor, to_unsigned, &python, to_unsigned,
                          &stock))
        return NULL;
    return PyLong_FromUnsignedLongLong(sgb_gated_kernel(functor, python, stock));
}

static PyObject *named_tensor_kernel(PyObject *Py_UNUSED(module), PyObject *arguments) {
    uint64_t python = 0, has_names = 0, find_stock = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", to_unsigned, &python, to_unsigned, &has_names, to_unsigned,
                          &find_stock))
        return NULL;
    return PyLong_FromUnsignedLongLong(sgb_named_tensor_kernel(python, has_names, find_stock));
}

static PyObject *start_caching_calls(PyObject *Py_UNUSED(module), PyObject *path) {
    const char *text = PyBytes_AsString(path), *missing = text ? sgb_find_torch(text) : NULL;
    if (!text || missing)
        return text ? PyErr_Format(PyExc_OSError, "PyTorch lacks %s", missing) : NULL;
    errno = sgb_start_caching_calls();
    return errno ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *check_calls(PyObject *Py_UNUSED(module), PyObject *checks) {
    sgb_checks_calls = checks == Py_True;
    Py_RETURN_NONE;
}

static PyObject *take_repeated(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return sgb_wrap_repeated();
}

static PyObject *caching_function(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *function = NULL, *tensor = NULL, *parameter = NULL, *dtype = NULL, *seed = NULL;
    if (!PyArg_ParseTuple(arguments, "OOOOO", &function, &tensor, &parameter, &dtype, &seed))
        return NULL;
    return sgb_caching_function(function, tensor, parameter, dtype, seed);
}

static PyObject *caching_kernel(PyObject *Py_UNUSED(module), PyObject *arguments) {
    uint64_t python = 0, plain_keys = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_unsigned, &python, to_unsigned, &plain_keys))
        return NULL;
    return PyLong_FromUnsignedLongLong(sgb_caching_kernel(python, plain_keys));
}

static PyObject *mark_for_caching(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int count = 0;
    uint64_t stock = 0;
    if (!PyArg_ParseTuple(arguments, "iO&", &count, to_unsigned, &stock))
        return NULL;
    sgb_mark_for_caching(count, stock);
    Py_RETURN_NONE;
}

static PyObject *forget_calls(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    sgb_forget_calls();
    Py_RETURN_NONE;
}

static PyObject *do_not_cache(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    sgb_note_launch(NULL, NULL);
    Py_RETURN_NONE;
}

static PyObject *delta_state_bytes(PyObject *Py_UNUSED(module), PyObject *descriptor) {
    const char *packed = PyBytes_AsString(descriptor);
    int64_t bytes = 0;
    if (!packed)
        return NULL;
    const int32_t status = sgb_delta_state_bytes((const SgbDelta *)(const void *)packed, &bytes);
    return status == SGB_OK ? PyLong_FromLongLong(bytes) : finish(status);
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyUnicode_FromString(sgb_version());
}

static PyMethodDef methods[] = {{"caching_function", caching_function, METH_VARARGS},
                                {"caching_kernel", caching_kernel, METH_VARARGS},
                                {"check_calls", check_calls, METH_O},
                                {"compile_ahead", compile_ahead, METH_VARARGS},
                                {"create", create, METH_VARARGS},
                                {"delta_state_bytes", delta_state_bytes, METH_O},
                                {"do_not_cache", do_not_cache, METH_NOARGS},
                                {"forget_calls", forget_calls, METH_NOARGS},
                                {"info", info, METH_O},
                                {"gated_kernel", gated_kernel, METH_VARARGS},
                                {"layer", layer, METH_VARARGS},
                                {"mark_for_caching", mark_for_caching, METH_VARARGS},
                                {"named_tensor_kernel", named_tensor_kernel, METH_VARARGS},
                                {"probe_tensor", sgb_probe_tensor, METH_NOARGS},
                                {"read_memory", sgb_read_memory, METH_VARARGS},
                                {"read_stack", sgb_read_stack, METH_O},
                                {"run", run, METH_VARARGS},
                                {"sgb", sgb, METH_VARARGS},
                                {"start_caching_calls", start_caching_calls, METH_O},
                                {"synchronize", synchronize, METH_O},
                                {"take_repeated", take_repeated, METH_NOARGS},
                                {"unclaimed_kernels", unclaimed_kernels, METH_VARARGS},
                                {"version", version, METH_NOARGS},
                                {NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "sgemm_bi._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    return PyModuleDef_Init(&definition);
}
