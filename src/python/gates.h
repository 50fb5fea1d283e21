// Sends only the few calls that need it to Python, for operators whose other calls PyTorch computes exactly.
#ifndef SGB_PYTHON_GATES_H
#define SGB_PYTHON_GATES_H

#include <stdint.h>

// Gives the boxed function for the entry with this functor. That is `python` if there is no room for it.
uint64_t sgb_gated_kernel(uint64_t functor, uint64_t python, uint64_t stock);

#endif
