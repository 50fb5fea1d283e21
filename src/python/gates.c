#include "gates.h"

#include <stdatomic.h>

#include "torch_library.h"
#include "torch_stack.h"

enum { SLOTS = 512 };
enum { HALF = 5, FIRST_COMPLEX = 8, LAST_COMPLEX = 10, BFLOAT16 = 15 }; // PyTorch's numbers of those types

static SgbBoxed *python_kernel;
static struct {
    atomic_uintptr_t functor;
    SgbBoxed *stock;
} gates[SLOTS];

// Where the functor is, or would be.
static int slot_of(uintptr_t functor) {
    int slot = (int)(functor / 16 % SLOTS);
    while (gates[slot].functor && gates[slot].functor != functor)
        slot = (slot + 1) % SLOTS;
    return slot;
}

// Complex arithmetic differs between devices. And beside a GPU's 16-bit tensor, PyTorch takes a CPU's tensor
// for a number, which the same program on a CPU cannot know.
static bool needs_python(SgbStack *stack) {
    bool narrow = false, stray = false;
    for (SgbValue *value = stack->first; value < stack->end; value++) {
        int32_t dtype = 0, device = 0;
        if (value->tag != SGB_TENSOR_TAG || sgb_torch.dtype(&value->payload, &dtype) ||
            sgb_torch.device(&value->payload, &device))
            continue;
        if (dtype >= FIRST_COMPLEX && dtype <= LAST_COMPLEX)
            return true;
        narrow = narrow || (device != SGB_TORCH_CPU && (dtype == HALF || dtype == BFLOAT16));
        stray = stray || (device == SGB_TORCH_CPU && !sgb_is_number(&value->payload, dtype));
    }
    return narrow && stray;
}

static void kernel(void *functor, const void *operation, uint64_t keys, SgbStack *stack) {
    SgbBoxed *stock = gates[slot_of((uintptr_t)functor)].stock;
    (stock && !needs_python(stack) ? stock : python_kernel)(functor, operation, keys, stack);
}

uint64_t sgb_gated_kernel(uint64_t functor, uint64_t python, uint64_t stock) {
    static int used;
    if (used == SLOTS / 2)
        return python;
    const int slot = slot_of(functor);
    used += !gates[slot].functor;
    // NOLINTBEGIN(performance-no-int-to-ptr): ctypes gives addresses as integers
    python_kernel = (SgbBoxed *)python;
    gates[slot].stock = (SgbBoxed *)stock;
    // NOLINTEND(performance-no-int-to-ptr)
    gates[slot].functor = functor;
    return (uintptr_t)kernel;
}
