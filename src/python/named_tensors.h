// PyTorch cannot hand a named tensor to a Python kernel, so this C kernel stands in front of the mode's.
#ifndef SGB_PYTHON_NAMED_TENSORS_H
#define SGB_PYTHON_NAMED_TENSORS_H

#include <stdint.h>

// Takes the addresses of three functions, and gives that of a boxed kernel:
//   python      PyTorch's boxed function for Python kernels, which gets the calls without names
//   has_names   at::impl::has_names
//   find_stock  takes the functor of a call with names, and gives the boxed function that must run it
uint64_t sgb_named_tensor_kernel(uint64_t python, uint64_t has_names, uint64_t find_stock);

#endif
