// Caches the calls of a Python function. See cached_calls.h, and `cached` in cached_calls.py for what the
// function may do.
#ifndef SGB_PYTHON_CACHED_FUNCTIONS_H
#define SGB_PYTHON_CACHED_FUNCTIONS_H

#include <Python.h>

// Gives a function that stands for `function`. The others are classes: PyTorch's, and our Seed.
PyObject *sgb_caching_function(PyObject *function, PyObject *tensor, PyObject *parameter, PyObject *dtype,
                               PyObject *seed);

// sgb_take_repeated() as a list, or None.
PyObject *sgb_wrap_repeated(void);

#endif
