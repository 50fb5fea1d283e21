// Looks at PyTorch's memory in ways that cannot crash, so that Python can test its layout before anything
// relies on it. _native.pyi describes the functions.
#ifndef SGB_PYTHON_PROBES_H
#define SGB_PYTHON_PROBES_H

#include <Python.h>

PyObject *sgb_read_memory(PyObject *module, PyObject *arguments);
PyObject *sgb_read_stack(PyObject *module, PyObject *address);
PyObject *sgb_probe_tensor(PyObject *module, PyObject *nothing);

#endif
