// Keeps the calls of a Python function. See kept_calls.h, and `kept` in _kept.py for what the function may
// do.
#ifndef SGB_PYTHON_KEPT_FUNCTIONS_H
#define SGB_PYTHON_KEPT_FUNCTIONS_H

#include <Python.h>

// Gives a function that stands for `function`. The others are PyTorch's classes.
PyObject *sgb_keeping_function(PyObject *function, PyObject *tensor, PyObject *parameter, PyObject *dtype);

#endif
