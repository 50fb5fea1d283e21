// PyTorch's boxed calling convention: c10::IValue, torch::jit::Stack and a kernel's function.
#ifndef SGB_PYTHON_TORCH_STACK_H
#define SGB_PYTHON_TORCH_STACK_H

#include <stdint.h>

enum { SGB_TENSOR_TAG = 1 };

// A tensor's payload is an at::Tensor, which is a pointer to its TensorImpl.
typedef struct {
    void *payload;
    uint32_t tag;
} SgbValue;

typedef struct {
    SgbValue *first, *end;
} SgbStack;

// C++ exceptions pass through these.
typedef void SgbBoxed(void *functor, const void *operation, uint64_t keys, SgbStack *stack);

#endif
