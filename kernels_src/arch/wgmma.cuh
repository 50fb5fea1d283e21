// The wgmma instruction, for any width that is a multiple of 8 up to 256. The accumulators give the width.
#pragma once

#include "arch/ptx.cuh"
#include "arch/wgmma_operands.cuh"
#include "common/views.h"

template <int N>
struct Wgmma;

// clang-format off
#define SGB_WGMMA(n, keep, types) \
    "{.reg .pred p; setp.ne.b32 p, %" #keep ", 0; wgmma.mma_async.sync.aligned.m64n" #n types " {" SGB_NAMES_##n "}, "
#define SGB_FROM_SHARED(n, types, o0, o1, o2, o3, o4) \
    asm volatile(SGB_WGMMA(n, o0, types) "%" #o1 ", %" #o2 ", p, 1, 1, %" #o3 ", %" #o4 ";}" \
                 : SGB_BINDS_##n("+f") : "r"(keep), "l"(a), "l"(b), "n"(LAYOUT_A), "n"(LAYOUT_B))
#define SGB_FROM_REGISTERS(n, types, o0, o1, o2, o3, o4, o5, o6) \
    asm volatile(SGB_WGMMA(n, o0, types) "{%" #o1 ", %" #o2 ", %" #o3 ", %" #o4 "}, %" #o5 ", p, 1, 1, %" #o6 ";}" \
                 : SGB_BINDS_##n("+f") : "r"(keep), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(LAYOUT_B))
#define SGB_DEFINE_WIDTH(n, o0, o1, o2, o3, o4, o5, o6) \
    template <> \
    struct Wgmma<n> { \
        template <int FORMAT, int LAYOUT_A, int LAYOUT_B, class Sums> \
        SGB_INLINE void from_shared(Sums &d, uint64_t a, uint64_t b, int keep) { \
            if constexpr (FORMAT == SGB_TYPE_BF16) \
                SGB_FROM_SHARED(n, "k16.f32.bf16.bf16", o0, o1, o2, o3, o4); \
            else \
                SGB_FROM_SHARED(n, "k16.f32.f16.f16", o0, o1, o2, o3, o4); \
        } \
        template <int FORMAT, int LAYOUT_B, class Sums> \
        SGB_INLINE void from_registers(Sums &d, const uint32_t *a, uint64_t b, int keep) { \
            if constexpr (FORMAT == SGB_TYPE_BF16) \
                SGB_FROM_REGISTERS(n, "k16.f32.bf16.bf16", o0, o1, o2, o3, o4, o5, o6); \
            else \
                SGB_FROM_REGISTERS(n, "k16.f32.f16.f16", o0, o1, o2, o3, o4, o5, o6); \
        } \
        template <class Sums> \
        SGB_INLINE void of_e4m3(Sums &d, uint64_t a, uint64_t b, int keep) { \
            asm volatile(SGB_WGMMA(n, o0, "k32.f32.e4m3.e4m3") "%" #o1 ", %" #o2 ", p, 1, 1;}" \
                         : SGB_BINDS_##n("+f") : "r"(keep), "l"(a), "l"(b)); \
        } \
        template <class Counts> \
        SGB_INLINE void and_popcount(Counts &d, uint64_t a, uint64_t b, int keep) { \
            asm volatile(SGB_WGMMA(n, o0, "k256.s32.b1.b1.and.popc") "%" #o1 ", %" #o2 ", p;}" \
                         : SGB_BINDS_##n("+r") : "r"(keep), "l"(a), "l"(b)); \
        } \
    };
SGB_WGMMA_WIDTHS(SGB_DEFINE_WIDTH)
// clang-format on

// d = A B, or d += A B with `keep`, for 64 rows and 16 terms. d[4j + 2h + c] is column 8j + 2 (lane % 4) + c
// of row 16 warp + 8h + lane / 4. a and b are matrix descriptors.
template <int FORMAT, int LAYOUT_A, int LAYOUT_B, int COUNT>
SGB_INLINE void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b, int keep) {
    Wgmma<2 * COUNT>::template from_shared<FORMAT, LAYOUT_A, LAYOUT_B>(d, a, b, keep);
}

// The same for an A in the four registers that mma.sync would take. They must not change until it ends.
template <int FORMAT, int LAYOUT_B, int COUNT>
SGB_INLINE void wgmma_from_registers(float (&d)[COUNT], const uint32_t *a, uint64_t b, int keep) {
    Wgmma<2 * COUNT>::template from_registers<FORMAT, LAYOUT_B>(d, a, b, keep);
}

// Like wgmma(), for 32 E4M3 codes of K-major rows.
template <int COUNT>
SGB_INLINE void wgmma_e4m3(float (&d)[COUNT], uint64_t a, uint64_t b, int keep) {
    Wgmma<2 * COUNT>::of_e4m3(d, a, b, keep);
}

// Like wgmma(), for 256 bits of K-major rows: d counts those that are set in both. Past 32, the width is a
// multiple of 16.
template <int COUNT>
SGB_INLINE void wgmma_and(uint32_t (&d)[COUNT], uint64_t a, uint64_t b, int keep) {
    Wgmma<2 * COUNT>::and_popcount(d, a, b, keep);
}

SGB_INLINE void begin_wgmma() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

SGB_INLINE void commit_wgmma() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
SGB_INLINE void await_wgmma() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the accumulators above the wait for them.
template <int COUNT>
SGB_INLINE void settle(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(d[i])::"memory");
}

template <int COUNT>
SGB_INLINE void settle(uint32_t (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+r"(d[i])::"memory");
}

// Describes swizzled rows of ROW_BYTES in shared memory. `atom_bytes` is the distance to the next
// ROW_BYTES of an operand whose rows are terms; an operand whose rows hold terms ignores it.
template <int ROW_BYTES>
SGB_INLINE uint64_t matrix_descriptor(uint32_t address, uint32_t atom_bytes) {
    constexpr uint64_t SWIZZLE = ROW_BYTES == 128  ? 1
                                 : ROW_BYTES == 64 ? 2
                                                   : 3,
                       EIGHT_ROWS = 8 * ROW_BYTES / 16;
    const uint32_t low = (address % 0x40000) / 16 + (atom_bytes / 16 << 16);
    return low | EIGHT_ROWS << 32 | SWIZZLE << 62;
}

// Describes rows that hold terms, with no swizzle: each has 16 bytes, and then more that lie `apart`.
SGB_INLINE uint64_t plain_descriptor(uint32_t address, uint32_t apart) {
    constexpr uint64_t EIGHT_ROWS = 8;
    return ((address % 0x40000) / 16 + (apart / 16 << 16)) | EIGHT_ROWS << 32;
}

// Describes 8 x 8 matrices of 128 bytes each, by the distances to the one with the next terms and the next
// indices.
SGB_INLINE uint64_t tiled_descriptor(uint32_t address, uint32_t terms, uint32_t indices) {
    return ((address % 0x40000) / 16 + (terms / 16 << 16)) | (uint64_t)(indices / 16) << 32;
}

SGB_INLINE uint64_t moved_descriptor(uint64_t descriptor, uint32_t bytes) {
    return (descriptor & ~0xFFFFFFFFULL) | ((uint32_t)descriptor + bytes / 16);
}

// Moved by so many times 16 bytes. The shuffle hides how it was made, so that each further move is one
// addition.
SGB_INLINE uint64_t uniform_descriptor(uint64_t descriptor, uint32_t chunks) {
    return (descriptor & ~0xFFFFFFFFULL) | __shfl_sync(~0U, (uint32_t)descriptor + chunks, 0);
}
