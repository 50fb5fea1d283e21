#include "probes.h"

#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

#include "torch_library.h"
#include "torch_stack.h"

// The operating system refuses to write a bad address to a pipe, where reading it here would crash.
static bool copy_safely(void *to, const void *from, size_t bytes) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        return false;
    }
    bool copied = true;
    for (size_t done = 0; copied && done < bytes; done += PIPE_BUF) {
        const size_t piece = bytes - done < PIPE_BUF ? bytes - done : PIPE_BUF;
        copied = write(ends[1], (const char *)from + done, piece) == (ssize_t)piece &&
                 read(ends[0], (char *)to + done, piece) == (ssize_t)piece;
    }
    close(ends[0]);
    close(ends[1]);
    if (!copied)
        PyErr_Format(PyExc_OSError, "the %zu bytes at %p cannot be read", bytes, from);
    return copied;
}

PyObject *sgb_read_memory(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *address = NULL;
    Py_ssize_t count = 0;
    if (!PyArg_ParseTuple(arguments, "On", &address, &count))
        return NULL;
    const void *from = PyLong_AsVoidPtr(address);
    PyObject *bytes = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(NULL, count);
    if (bytes && !copy_safely(PyBytes_AsString(bytes), from, (size_t)count))
        Py_CLEAR(bytes);
    return bytes;
}

PyObject *sgb_read_stack(PyObject *Py_UNUSED(module), PyObject *address) {
    const void *from = PyLong_AsVoidPtr(address);
    SgbStack stack;
    SgbValue values[16] = {0};
    if (PyErr_Occurred() || !copy_safely(&stack, from, sizeof stack))
        return NULL;
    const uintptr_t bytes = (uintptr_t)stack.end - (uintptr_t)stack.first;
    if (bytes > sizeof values || bytes % sizeof *values)
        return PyErr_Format(PyExc_OSError, "a stack cannot reach from %p to %p", (void *)stack.first,
                            (void *)stack.end);
    PyObject *list =
        copy_safely(values, stack.first, bytes) ? PyList_New((Py_ssize_t)(bytes / sizeof *values)) : NULL;
    for (Py_ssize_t i = 0; list && i < Py_SIZE(list); i++) {
        PyObject *pair = Py_BuildValue("NN", PyBool_FromLong(values[i].tag == SGB_TENSOR_TAG),
                                       PyLong_FromVoidPtr(values[i].payload));
        if (!pair || PyList_SetItem(list, i, pair) != 0)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *sgb_probe_tensor(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    const int64_t size = 3, stride = 1;
    SgbTensor tensor = NULL;
    void *first_word = NULL;
    if (sgb_torch.empty(1, &size, &stride, SGB_TORCH_BYTE, SGB_TORCH_CPU, -1, &tensor))
        return PyErr_Format(PyExc_OSError, "PyTorch's C interface made no tensor");
    PyObject *pair = copy_safely(&first_word, tensor, sizeof first_word)
                         ? Py_BuildValue("NN", sgb_torch.wrap(tensor), PyLong_FromVoidPtr(first_word))
                         : NULL;
    sgb_torch.destroy(tensor);
    return pair;
}
