#include "named_tensors.h"

#include <stdbool.h>

// c10::IValue and torch::jit::Stack.
enum { TENSOR_TAG = 1 };
typedef struct {
    const void *payload;
    uint32_t tag;
} Value;
typedef struct {
    const Value *first, *end;
} Stack;

typedef void Boxed(void *functor, const void *operation, uint64_t keys, Stack *stack);
typedef bool HasNames(const void *tensor);
typedef Boxed *FindStock(void *functor);

static Boxed *python_kernel;
static HasNames *tensor_has_names;
static FindStock *stock_kernel_of;

// C++ exceptions pass through it.
static void kernel(void *functor, const void *operation, uint64_t keys, Stack *stack) {
    bool named = false;
    for (const Value *value = stack->first; value < stack->end; value++)
        named = named || (value->tag == TENSOR_TAG && tensor_has_names(value->payload));
    (named ? stock_kernel_of(functor) : python_kernel)(functor, operation, keys, stack);
}

uint64_t sgb_named_tensor_kernel(uint64_t python, uint64_t has_names, uint64_t find_stock) {
    // NOLINTBEGIN(performance-no-int-to-ptr): ctypes gives addresses as integers
    python_kernel = (Boxed *)python;
    tensor_has_names = (HasNames *)has_names;
    stock_kernel_of = (FindStock *)find_stock;
    // NOLINTEND(performance-no-int-to-ptr)
    return (uintptr_t)kernel;
}
