#include "named_tensors.h"

#include <stdbool.h>

#include "torch_stack.h"

typedef bool HasNames(const void *tensor);
typedef SgbBoxed *FindStock(void *functor);

static SgbBoxed *python_kernel;
static HasNames *tensor_has_names;
static FindStock *stock_kernel_of;

static void kernel(void *functor, const void *operation, uint64_t keys, SgbStack *stack) {
    bool named = false;
    for (const SgbValue *value = stack->first; value < stack->end; value++)
        named = named || (value->tag == SGB_TENSOR_TAG && tensor_has_names(value->payload));
    (named ? stock_kernel_of(functor) : python_kernel)(functor, operation, keys, stack);
}

uint64_t sgb_named_tensor_kernel(uint64_t python, uint64_t has_names, uint64_t find_stock) {
    // NOLINTBEGIN(performance-no-int-to-ptr): ctypes gives addresses as integers
    python_kernel = (SgbBoxed *)python;
    tensor_has_names = (HasNames *)has_names;
    stock_kernel_of = (FindStock *)find_stock;
    // NOLINTEND(performance-no-int-to-ptr)
    return (uintptr_t)kernel;
}
