// What NVRTC declares by itself, so that clang-tidy can read the kernels without a CUDA toolkit.
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __grid_constant__
#define __CUDACC_RTC__ 1

#include <__clang_cuda_builtin_vars.h>

__device__ float fmaf(float a, float b, float c);
__device__ float __uint_as_float(unsigned bits);
__device__ unsigned __float_as_uint(float value);
__device__ void *__cvta_global_to_generic(unsigned long address);
__device__ void *__cvta_shared_to_generic(unsigned long address);
__device__ unsigned long __cvta_generic_to_shared(const void *pointer);
__device__ double fma(double a, double b, double c);
__device__ double sqrt(double value);
__device__ float sqrtf(float value);
__device__ float fabsf(float value);
__device__ float ceilf(float value);
__device__ float rintf(float value);
__device__ double floor(double value);
__device__ double rint(double value);
__device__ double fabs(double value);
__device__ unsigned __brev(unsigned bits);
__device__ float copysignf(float magnitude, float sign);
__device__ float fminf(float a, float b);
__device__ float fmaxf(float a, float b);
__device__ float __fmul_rz(float a, float b);
__device__ int __popc(unsigned bits);
__device__ int __ffs(int bits);
__device__ unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift);
__device__ int __all_sync(unsigned mask, int predicate);
__device__ int __any_sync(unsigned mask, int predicate);
__device__ unsigned __ballot_sync(unsigned mask, int predicate);
__device__ int __reduce_add_sync(unsigned mask, int value);
__device__ int __reduce_min_sync(unsigned mask, int value);
__device__ unsigned __reduce_min_sync(unsigned mask, unsigned value);
__device__ int __reduce_max_sync(unsigned mask, int value);
__device__ unsigned __reduce_max_sync(unsigned mask, unsigned value);
__device__ unsigned atomicAdd(unsigned *address, unsigned value);
__device__ unsigned long long atomicAdd(unsigned long long *address, unsigned long long value);
__device__ unsigned atomicMax(unsigned *address, unsigned value);
__device__ void __syncwarp();
__device__ int __ffs(int value);
__device__ double copysign(double size, double sign);
__device__ double fmod(double a, double b);
__device__ void __assertfail(const char *message, const char *file, unsigned line, const char *function,
                             unsigned long character_bytes);
template <class T>
__device__ T __shfl_xor_sync(unsigned mask, T value, int distance);
template <class T>
__device__ T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32);
template <class T>
__device__ T __shfl_sync(unsigned mask, T value, int lane, int width = 32);
