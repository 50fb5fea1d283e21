// sgemm_bi._native: the C interface for Python, on the stable ABI. _native.pyi describes the functions.
// Descriptors arrive as packed bytes, so an operation is one row of a table here.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <string.h>

#include "sgemm_bi.h"

static const char *const CAPSULE = "sgemm_bi.engine";

// Each row is an operation whose sgb_NAME_plan takes an engine and a descriptor, and its family.
#define OPERATIONS(X)                                                                                        \
    X(product, SGB_FAMILY_DENSE)                                                                             \
    X(bias_gradient, SGB_FAMILY_DENSE)                                                                       \
    X(quantize, SGB_FAMILY_QUANTIZED)                                                                        \
    X(quantize_from_host, SGB_FAMILY_QUANTIZED)                                                              \
    X(dequantize, SGB_FAMILY_QUANTIZED)                                                                      \
    X(quantized_product, SGB_FAMILY_QUANTIZED)                                                               \
    X(pack_signs, SGB_FAMILY_BINARY)                                                                         \
    X(unpack_signs, SGB_FAMILY_BINARY)                                                                       \
    X(binary_product, SGB_FAMILY_BINARY)                                                                     \
    X(qr_factor, SGB_FAMILY_QR)                                                                              \
    X(qr_apply, SGB_FAMILY_QR)                                                                               \
    X(qr_materialize, SGB_FAMILY_QR)                                                                         \
    X(rows, SGB_FAMILY_ROWS)                                                                                 \
    X(rows_backward, SGB_FAMILY_ROWS)                                                                        \
    X(attention, SGB_FAMILY_ATTENTION)                                                                       \
    X(attention_backward, SGB_FAMILY_ATTENTION)                                                              \
    X(grouped_product, SGB_FAMILY_GROUPED)

#define PLANNER(name, family)                                                                                \
    static int32_t plan_##name(const SgbEngine *engine, const void *descriptor, SgbPlan **plan) {            \
        return sgb_##name##_plan(engine, descriptor, plan);                                                  \
    }
OPERATIONS(PLANNER)

typedef struct {
    const char *name;
    uint32_t family;
    int32_t (*plan)(const SgbEngine *engine, const void *descriptor, SgbPlan **plan);
} Operation;

#define ROW(name, family) {#name, family, plan_##name},
static const Operation TABLE[] = {OPERATIONS(ROW){NULL}};

// Runs a call of the library while other Python threads go on.
#define UNLOCKED(status, call)                                                                               \
    do {                                                                                                     \
        PyThreadState *thread = PyEval_SaveThread();                                                         \
        (status) = (call);                                                                                   \
        PyEval_RestoreThread(thread);                                                                        \
    } while (0)

static PyObject *fail(int32_t status) {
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
    for (const Operation *row = TABLE; text && row->name; row++)
        if (strcmp(text, row->name) == 0) {
            *(const Operation **)operation = row;
            return 1;
        }
    if (text)
        PyErr_Format(PyExc_ValueError, "there is no operation %R", name);
    return 0;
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
    sgb_engine_destroy(PyCapsule_GetPointer(capsule, CAPSULE));
}

static PyObject *create(PyObject *Py_UNUSED(module), PyObject *arguments) {
    SgbEngineOptions options = {
        .size = sizeof options, .families = SGB_FAMILY_NONE, .scratch_bytes = SGB_NO_SCRATCH};
    SgbEngine *engine = NULL;
    int32_t status = SGB_OK;
    if (!PyArg_ParseTuple(arguments, "iiz", &options.device, &options.threads, &options.nvrtc_path))
        return NULL;
    UNLOCKED(status, sgb_engine_create_with(&options, &engine));
    if (status != SGB_OK)
        return fail(status);
    PyObject *capsule = PyCapsule_New(engine, CAPSULE, destroy);
    if (!capsule)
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
    return Py_BuildValue("{ss ss ss sN si}", "name", about.name, "architecture", about.architecture,
                         "arithmetic", about.arithmetic == SGB_ARITHMETIC_AMPERE ? "ampere" : "hopper",
                         "verified", PyBool_FromLong(about.verified), "kernels", about.kernels);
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

static int32_t make_plan(SgbEngine *engine, const Operation *operation, const char *descriptor,
                         SgbPlan **plan) {
    int32_t status = operation->plan(engine, descriptor, plan);
    if (status != SGB_ERR_NOT_LOADED)
        return status;
    UNLOCKED(status, sgb_engine_load(engine, operation->family));
    return status == SGB_OK ? operation->plan(engine, descriptor, plan) : status;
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

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    SgbEngine *engine = NULL;
    const Operation *operation = NULL;
    char *descriptor = NULL;
    PyObject *allocate = NULL;
    SgbLaunch launch = {.size = sizeof launch};
    SgbPlan *plan = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&O", to_engine, &engine, to_operation, &operation, to_descriptor,
                          &descriptor, to_unsigned, &launch.stream, &allocate))
        return NULL;
    launch.stream = launch.stream ? launch.stream : SGB_STREAM_LEGACY;
    int32_t status = make_plan(engine, operation, descriptor, &plan);
    if (status != SGB_OK)
        return fail(status);
    PyObject *workspace = find_workspace(plan, allocate, &launch), *result = NULL;
    if (workspace) {
        UNLOCKED(status, sgb_plan_run(plan, &launch));
        result = finish(status);
        Py_DECREF(workspace);
    }
    sgb_plan_destroy(plan);
    return result;
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyUnicode_FromString(sgb_version());
}

static PyMethodDef methods[] = {{"create", create, METH_VARARGS},
                                {"info", info, METH_O},
                                {"layer", layer, METH_VARARGS},
                                {"run", run, METH_VARARGS},
                                {"synchronize", synchronize, METH_O},
                                {"version", version, METH_NOARGS},
                                {NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "sgemm_bi._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    return PyModuleDef_Init(&definition);
}
