#include "cached_functions.h"

#include "cached_calls.h"

enum { DEEPEST = 4 }; // tuples and lists within each other

static struct {
    PyObject *tensor, *parameter, *dtype, *seed;
    PyObject *implementation; // the name of the attribute that has the address of a TensorImpl
} known;

// NULL unless it is a tensor of one of PyTorch's own two classes.
static void *implementation_of(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != known.tensor && type != known.parameter)
        return NULL;
    PyObject *address = PyObject_GetAttr(object, known.implementation);
    void *found = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return found;
}

static bool is_sequence(PyObject *object) {
    return PyTuple_Check(object) || PyList_CheckExact(object);
}

// Borrowed, and NULL beyond the end.
static PyObject *item_of(PyObject *sequence, Py_ssize_t index) {
    return index >= Py_SIZE(sequence) ? NULL
           : PyTuple_Check(sequence)  ? PyTuple_GetItem(sequence, index)
                                      : PyList_GetItem(sequence, index);
}

// An argument's first word is the address of its class, or its own if it is the only one with its value.
// NOLINTNEXTLINE(misc-no-recursion): the depth is limited
static bool add_argument(SgbTensorCall *call, PyObject *argument, int depth) {
    PyObject *type = (PyObject *)Py_TYPE(argument);
    const bool unique = argument == Py_None || PyBool_Check(argument) || type == known.dtype;
    sgb_add_word(call, (uintptr_t)(unique ? argument : type == known.parameter ? known.tensor : type));
    if (unique)
        return true;
    if (type == known.seed && !call->seeded) {
        call->seed = PyLong_AsUnsignedLongLongMask(argument);
        return call->seeded = true;
    }
    if (PyLong_CheckExact(argument)) {
        int overflow = 0;
        sgb_add_word(call, (uint64_t)PyLong_AsLongLongAndOverflow(argument, &overflow));
        return !overflow;
    }
    if (PyFloat_CheckExact(argument)) {
        const double number = PyFloat_AsDouble(argument);
        sgb_add_word(call, sgb_word_at(&number, 0));
        return true;
    }
    if (is_sequence(argument)) {
        bool added = depth < DEEPEST;
        sgb_add_word(call, (uint64_t)Py_SIZE(argument));
        for (Py_ssize_t i = 0; added && i < Py_SIZE(argument); i++)
            added = add_argument(call, item_of(argument, i), depth + 1);
        return added;
    }
    void *tensor = implementation_of(argument);
    return tensor && sgb_add_tensor(call, &tensor);
}

static void cache_call(const SgbTensorCall *call, PyObject *result) {
    const bool many = PyTuple_CheckExact(result) || PyList_CheckExact(result);
    SgbResults results = {.container = many ? Py_TYPE(result) : NULL};
    for (; results.count < (many ? Py_SIZE(result) : 1); results.count++) {
        void *tensor = implementation_of(many ? item_of(result, results.count) : result);
        if (!tensor || results.count == SGB_MOST_RESULTS ||
            !sgb_read_layout(&tensor, &results.layouts[results.count]))
            return;
    }
    sgb_cache_call(call, &results);
}

// Takes over the tensors.
static PyObject *wrap(void *container, SgbTensor *tensors, int count) {
    const bool listed = container == &PyList_Type;
    PyObject *result = !container ? sgb_torch.wrap(tensors[0])
                       : listed   ? PyList_New(count)
                                  : PyTuple_New(count);
    for (int i = 0; i < count; i++) {
        if (container && result)
            (listed ? PyList_SetItem : PyTuple_SetItem)(result, i, sgb_torch.wrap(tensors[i]));
        sgb_torch.destroy(tensors[i]);
    }
    return result;
}

static PyObject *call_or_repeat(PyObject *function, PyObject *arguments) {
    SgbTensorCall call;
    const bool described = sgb_begin_call(&call, function) && add_argument(&call, arguments, 0);
    if (PyErr_Occurred())
        return NULL;
    SgbCachedCall *cached = described ? sgb_find_call(&call) : NULL;
    if (cached && sgb_checks_calls) {
        sgb_repeat_aside(cached, &call);
    } else if (cached) {
        SgbTensor tensors[SGB_MOST_RESULTS];
        PyThreadState *thread = PyEval_SaveThread();
        const bool repeated = sgb_repeat(cached, &call, tensors);
        PyEval_RestoreThread(thread);
        if (repeated)
            return wrap(cached->results.container, tensors, cached->results.count);
    }
    PyObject *result = PyObject_CallObject(function, arguments);
    if (result && described && !cached)
        cache_call(&call, result);
    if (PyErr_Occurred())
        Py_CLEAR(result);
    return result;
}

PyObject *sgb_wrap_repeated(void) {
    SgbTensor tensors[SGB_MOST_RESULTS];
    const int count = sgb_take_repeated(tensors);
    return count < 0 ? Py_NewRef(Py_None) : wrap(&PyList_Type, tensors, count);
}

PyObject *sgb_caching_function(PyObject *function, PyObject *tensor, PyObject *parameter, PyObject *dtype,
                               PyObject *seed) {
    static PyMethodDef definition = {"cached", call_or_repeat, METH_VARARGS};
    if (!known.implementation) {
        known.tensor = Py_NewRef(tensor);
        known.parameter = Py_NewRef(parameter);
        known.dtype = Py_NewRef(dtype);
        known.seed = Py_NewRef(seed);
        known.implementation = PyUnicode_InternFromString("_cdata");
    }
    sgb_forget_calls(); // of a function that once had this address
    return known.implementation ? PyCFunction_NewEx(&definition, function, NULL) : NULL;
}
