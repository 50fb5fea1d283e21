// Wrappers for the PTX that every GPU from sm_80 has, and small helpers for shared memory.
#pragma once

#include "common/packed.cuh"

extern __shared__ __align__(1024) unsigned char shared_memory[];

// Hides how a value was computed, so that the compiler keeps it in a register instead of computing
// it again inside a main loop.
template <class T>
SGB_INLINE T opaque(T value) {
    if constexpr (sizeof(T) == 8)
        asm volatile("" : "+l"(value));
    else
        asm volatile("" : "+r"(value));
    return value;
}

// Like opaque(), but proof against the assembler too, which sees through an empty asm. The whole warp calls
// it.
SGB_INLINE uint32_t pinned(uint32_t value) {
    return __shfl_sync(~0U, value, (int)(threadIdx.x % 32));
}

// Read afresh, so that work for a rare path is not hoisted into registers that a main loop needs.
SGB_INLINE uint32_t thread_index() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

SGB_INLINE uint32_t lane_index() {
    return threadIdx.x % 32;
}

// The shuffle tells the compiler that the value is the same across the warp.
SGB_INLINE int warp_index() {
    return __shfl_sync(~0U, (int)(threadIdx.x / 32), 0);
}

SGB_INLINE uint32_t shared_start() {
    return (uint32_t)__cvta_generic_to_shared(shared_memory);
}

template <class T>
SGB_INLINE T &shared_at(uint32_t address) {
    return *static_cast<T *>(__cvta_shared_to_generic(address));
}

// Permutes the 16-byte chunks of a row so that eight rows of one column meet all banks. For rows of
// 32, 64 and 128 bytes this is also TMA's swizzle.
template <int ROW_BYTES>
SGB_INLINE constexpr uint32_t swizzled(int row, int byte) {
    constexpr uint32_t SPAN = power_of_two_in(ROW_BYTES, 128);
    return row * ROW_BYTES + (byte ^ (uint32_t)row / (128 / SPAN) % (SPAN / 16) * 16);
}

SGB_INLINE void load_if(bool wanted, Chunk &words, uint64_t from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(words.at[0]), "+r"(words.at[1]), "+r"(words.at[2]), "+r"(words.at[3])
                 : "l"(from), "r"((int)wanted));
}

SGB_INLINE void load_if(bool wanted, Vector<uint32_t, 2> &words, uint64_t from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.L2::128B.v2.b32 {%0, %1}, [%2];}"
                 : "+r"(words.at[0]), "+r"(words.at[1])
                 : "l"(from), "r"((int)wanted));
}

SGB_INLINE void copy_async_if(bool wanted, uint32_t to, uint64_t from) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}"
                 :
                 : "r"(to), "l"(from), "r"((int)wanted));
}

// Copies `bytes` of SIZE and fills the rest with zeros.
template <int SIZE>
SGB_INLINE void copy_async_padded(uint32_t to, uint64_t from, int bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(to), "l"(from), "n"(SIZE), "r"(bytes));
}

// `from` is not read for zeros, but must be a valid address.
SGB_INLINE void copy_chunk_or_zeros(uint32_t to, uint64_t from, bool copies) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(to), "l"(from), "r"(copies ? 16 : 0));
}

// Asks for the line to be in L2. It is only a hint and L2 is coherent, so it may come before pdl_wait().
SGB_INLINE void request_line(uint64_t address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

SGB_INLINE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
SGB_INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Programmatic dependent launch: from sm_90 a kernel may start while the previous one in its stream still
// runs. It must not read or write global memory before this returns. The next kernel may then start its own
// set-up.
SGB_INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The wait of pdl_wait() alone, for a kernel that lets the next one start later.
SGB_INLINE void pdl_wait_alone() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start before this one has waited. That one must be of the same call, and must count
// the kernel before this one as still running.
SGB_INLINE void pdl_let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A kernel starts once the last one has passed its pdl_wait(), so those before that one have ended. After
// this, which empties L1, it may read what they wrote without waiting.
SGB_INLINE void see_earlier_kernels() {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// Byte i of the result is byte (selector >> 4i) % 8 of the pair, or its sign if bit 4i + 3 is set.
SGB_INLINE uint32_t permuted(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}
