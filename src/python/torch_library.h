// The functions of PyTorch's that the extension calls. It finds them at run time, so it links to no PyTorch.
#ifndef SGB_PYTHON_TORCH_LIBRARY_H
#define SGB_PYTHON_TORCH_LIBRARY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SGB_TORCH_CPU = 0, SGB_TORCH_BYTE = 0 }; // PyTorch's numbers of that device and that type
enum { SGB_MOST_TORCH_RANK = 6 };

typedef void **SgbTensor; // an at::Tensor *, which points to a pointer to its TensorImpl

// PyTorch's stable C interface, and a few C++ functions that take and give only numbers and pointers.
#define SGB_TORCH_FUNCTIONS(X)                                                                               \
    X(int32_t, is_defined, "aoti_torch_is_defined", SgbTensor, bool *)                                       \
    X(int32_t, data, "aoti_torch_get_data_ptr", SgbTensor, uint64_t *)                                       \
    X(int32_t, rank, "aoti_torch_get_dim", SgbTensor, int64_t *)                                             \
    X(int32_t, sizes, "aoti_torch_get_sizes", SgbTensor, int64_t **)                                         \
    X(int32_t, strides, "aoti_torch_get_strides", SgbTensor, int64_t **)                                     \
    X(int32_t, dtype, "aoti_torch_get_dtype", SgbTensor, int32_t *)                                          \
    X(int32_t, device, "aoti_torch_get_device_type", SgbTensor, int32_t *)                                   \
    X(int32_t, index, "aoti_torch_get_device_index", SgbTensor, int32_t *)                                   \
    X(size_t, element_size, "aoti_torch_dtype_element_size", int32_t)                                        \
    X(int32_t, empty, "aoti_torch_empty_strided", int64_t, const int64_t *, const int64_t *, int32_t,        \
      int32_t, int32_t, SgbTensor *)                                                                         \
    X(int32_t, undefined, "aoti_torch_new_uninitialized_tensor", SgbTensor *)                                \
    X(int32_t, destroy, "aoti_torch_delete_tensor_object", SgbTensor)                                        \
    X(bool, grad_mode, "aoti_torch_grad_mode_is_enabled", void)                                              \
    X(bool, requires_grad, "_ZNK3c1010TensorImpl13requires_gradEv", void *)                                  \
    X(SgbTensor, tangent, "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE", void *, uint64_t, SgbTensor) \
    X(int8_t, result_type, "_ZN2at6native11result_typeERKNS_6TensorES3_", SgbTensor, SgbTensor)              \
    X(void *, wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE", SgbTensor)                                    \
    X(int, threads, "_ZN2at15get_num_threadsEv", void)                                                       \
    X(void *, context, "_ZN2at13globalContextEv", void)                                                      \
    X(bool, flash, "_ZNK2at7Context19userEnabledFlashSDPEv", void *)                                         \
    X(bool, efficient, "_ZNK2at7Context26userEnabledMemEfficientSDPEv", void *)                              \
    X(bool, math, "_ZNK2at7Context18userEnabledMathSDPEv", void *)                                           \
    X(bool, cudnn, "_ZNK2at7Context19userEnabledCuDNNSDPEv", void *)

typedef struct {
#define DECLARE(Result, name, symbol, ...) Result (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
    SGB_TORCH_FUNCTIONS(DECLARE)
#undef DECLARE
    int32_t (*stream)(int32_t index, uint64_t *stream); // only in a build with CUDA
    bool (*has_names)(void *tensor);                    // only where there are named tensors
} SgbTorch;

extern SgbTorch sgb_torch;

// Gives NULL, or the symbol that the PyTorch whose extension is at `path` lacks. Nothing here may then be
// used.
const char *sgb_find_torch(const char *path);

typedef struct {
    uint64_t address, span; // in bytes
    int64_t rank, elements, sizes[SGB_MOST_TORCH_RANK], strides[SGB_MOST_TORCH_RANK];
    int32_t dtype, device, index;
} SgbTensorLayout;

bool sgb_is_defined(SgbTensor tensor);

// Whether a tensor of this type stands for a number of Python's, as the second operand of `x * 0.1` does.
bool sgb_is_number(SgbTensor tensor, int32_t dtype);

// False for a tensor with names, with too many dimensions or with no memory.
bool sgb_read_layout(SgbTensor tensor, SgbTensorLayout *layout);

#endif
