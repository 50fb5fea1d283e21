#include "torch_library.h"

#include <dlfcn.h>

SgbTorch sgb_torch;

enum { LONG = 4, HALF = 5, DOUBLE = 7 }; // PyTorch's numbers of those types

// Tensors with no dimensions, of the narrowest types. Only a number is promoted to those.
static SgbTensor byte, half;

const char *sgb_find_torch(const char *path) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        return path;
#define FIND(Result, name, symbol, ...)                                                                      \
    if (!(*(void **)&sgb_torch.name = dlsym(library, symbol)))                                               \
        return symbol;
    SGB_TORCH_FUNCTIONS(FIND)
    *(void **)&sgb_torch.stream = dlsym(library, "aoti_torch_get_current_cuda_stream");
    *(void **)&sgb_torch.has_names = dlsym(library, "_ZN2at4impl9has_namesEPKN3c1010TensorImplE");
    const bool made =
        half || (sgb_torch.empty(0, NULL, NULL, SGB_TORCH_BYTE, SGB_TORCH_CPU, -1, &byte) == 0 &&
                 sgb_torch.empty(0, NULL, NULL, HALF, SGB_TORCH_CPU, -1, &half) == 0);
    return made ? NULL : "tensors with no dimensions";
}

bool sgb_is_number(SgbTensor tensor, int32_t dtype) {
    return (dtype == LONG || dtype == DOUBLE) &&
           sgb_torch.result_type(dtype == LONG ? byte : half, tensor) != dtype;
}

bool sgb_is_defined(SgbTensor tensor) {
    bool defined = false;
    return sgb_torch.is_defined(tensor, &defined) == 0 && defined;
}

bool sgb_read_layout(SgbTensor tensor, SgbTensorLayout *l) {
    const SgbTorch *torch = &sgb_torch;
    int64_t *sizes = NULL, *strides = NULL, last = 0;
    if ((torch->has_names && torch->has_names(*tensor)) || torch->rank(tensor, &l->rank) ||
        l->rank > SGB_MOST_TORCH_RANK || torch->sizes(tensor, &sizes) || torch->strides(tensor, &strides) ||
        torch->dtype(tensor, &l->dtype) || torch->device(tensor, &l->device) ||
        torch->index(tensor, &l->index) || torch->data(tensor, &l->address))
        return false;
    l->elements = 1;
    for (int i = 0; i < l->rank; i++) {
        l->elements *= l->sizes[i] = sizes[i];
        l->strides[i] = strides[i];
        last += (sizes[i] - 1) * strides[i];
    }
    l->span = l->elements ? (uint64_t)(last + 1) * torch->element_size(l->dtype) : 0;
    return l->address || !l->elements;
}
