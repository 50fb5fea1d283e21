// What every kernel uses: small vectors, integer helpers and global memory.
#pragma once

#include "common/numbers.h"

#define SGB_METHOD __device__ __forceinline__

template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
    T at[N];
};
using Chunk = Vector<uint32_t, 4>;
using Four = Vector<float, 4>;

template <class T>
SGB_INLINE constexpr T sgb_min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
SGB_INLINE constexpr T sgb_max(T a, T b) {
    return a < b ? b : a;
}

// The largest power of two that divides `number`, up to `limit`.
SGB_INLINE constexpr int power_of_two_in(int number, int limit) {
    return sgb_min(number & -number, limit);
}

SGB_INLINE constexpr int ceil_div(int number, int by) {
    return (number + by - 1) / by;
}

SGB_INLINE int clamped(int64_t number, int limit) {
    return (int)sgb_max<int64_t>(0, sgb_min<int64_t>(number, limit));
}

template <class T>
SGB_INLINE T &global_at(uint64_t address) {
    return *static_cast<T *>(sgb_pointer(address));
}
