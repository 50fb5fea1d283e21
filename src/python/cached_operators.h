// Caches the calls of an operator of PyTorch's, if its Python kernel says so. See cached_calls.h.
#ifndef SGB_PYTHON_CACHED_OPERATORS_H
#define SGB_PYTHON_CACHED_OPERATORS_H

#include <stdint.h>

// Gives the address of a boxed kernel that goes before `python`. Calls with dispatch keys other than
// `plain_keys` are never cached.
uint64_t sgb_caching_kernel(uint64_t python, uint64_t plain_keys);

// Marks the call that is returning on this thread, which has that many arguments, as one to cache. Its
// arguments must be tensors or own no memory. Unless `stock` is 0, that boxed kernel gives its result.
void sgb_mark_for_caching(int arguments, uint64_t stock);

#endif
