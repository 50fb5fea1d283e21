// The wgmma instruction, for SGB_WGMMA_N columns (a multiple of 16): by default the tile's.
#pragma once

#include "arch/ptx.cuh"
#include "dense/args.h"

#ifndef SGB_WGMMA_N
#define SGB_WGMMA_N SGB_TILE_N
#endif

// Inline assembly cannot loop over operands, so each width extends the lists of the one before.
// clang-format off
#define SGB_EIGHT(how, i) how(d[i]), how(d[(i) + 1]), how(d[(i) + 2]), how(d[(i) + 3]), how(d[(i) + 4]), how(d[(i) + 5]), how(d[(i) + 6]), how(d[(i) + 7])
#define SGB_NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define SGB_NAMES_32 SGB_NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define SGB_NAMES_48 SGB_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define SGB_NAMES_64 SGB_NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define SGB_NAMES_80 SGB_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define SGB_NAMES_96 SGB_NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define SGB_NAMES_112 SGB_NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define SGB_NAMES_128 SGB_NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define SGB_NAMES_144 SGB_NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define SGB_NAMES_160 SGB_NAMES_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define SGB_NAMES_176 SGB_NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define SGB_NAMES_192 SGB_NAMES_176 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define SGB_NAMES_208 SGB_NAMES_192 ", %99, %100, %101, %102, %103, %104, %105, %106"
#define SGB_NAMES_224 SGB_NAMES_208 ", %107, %108, %109, %110, %111, %112, %113, %114"
#define SGB_NAMES_240 SGB_NAMES_224 ", %115, %116, %117, %118, %119, %120, %121, %122"
#define SGB_NAMES_256 SGB_NAMES_240 ", %123, %124, %125, %126, %127, %128, %129, %130"
#define SGB_BINDS_16(how) SGB_EIGHT(how, 0)
#define SGB_BINDS_32(how) SGB_BINDS_16(how), SGB_EIGHT(how, 8)
#define SGB_BINDS_48(how) SGB_BINDS_32(how), SGB_EIGHT(how, 16)
#define SGB_BINDS_64(how) SGB_BINDS_48(how), SGB_EIGHT(how, 24)
#define SGB_BINDS_80(how) SGB_BINDS_64(how), SGB_EIGHT(how, 32)
#define SGB_BINDS_96(how) SGB_BINDS_80(how), SGB_EIGHT(how, 40)
#define SGB_BINDS_112(how) SGB_BINDS_96(how), SGB_EIGHT(how, 48)
#define SGB_BINDS_128(how) SGB_BINDS_112(how), SGB_EIGHT(how, 56)
#define SGB_BINDS_144(how) SGB_BINDS_128(how), SGB_EIGHT(how, 64)
#define SGB_BINDS_160(how) SGB_BINDS_144(how), SGB_EIGHT(how, 72)
#define SGB_BINDS_176(how) SGB_BINDS_160(how), SGB_EIGHT(how, 80)
#define SGB_BINDS_192(how) SGB_BINDS_176(how), SGB_EIGHT(how, 88)
#define SGB_BINDS_208(how) SGB_BINDS_192(how), SGB_EIGHT(how, 96)
#define SGB_BINDS_224(how) SGB_BINDS_208(how), SGB_EIGHT(how, 104)
#define SGB_BINDS_240(how) SGB_BINDS_224(how), SGB_EIGHT(how, 112)
#define SGB_BINDS_256(how) SGB_BINDS_240(how), SGB_EIGHT(how, 120)
#define SGB_AFTER_16 "%11, %12"
#define SGB_AFTER_32 "%19, %20"
#define SGB_AFTER_48 "%27, %28"
#define SGB_AFTER_64 "%35, %36"
#define SGB_AFTER_80 "%43, %44"
#define SGB_AFTER_96 "%51, %52"
#define SGB_AFTER_112 "%59, %60"
#define SGB_AFTER_128 "%67, %68"
#define SGB_AFTER_144 "%75, %76"
#define SGB_AFTER_160 "%83, %84"
#define SGB_AFTER_176 "%91, %92"
#define SGB_AFTER_192 "%99, %100"
#define SGB_AFTER_208 "%107, %108"
#define SGB_AFTER_224 "%115, %116"
#define SGB_AFTER_240 "%123, %124"
#define SGB_AFTER_256 "%131, %132"
// clang-format on
#define SGB_JOIN_EXPANDED(a, b) a##b
#define SGB_JOIN(a, b) SGB_JOIN_EXPANDED(a, b)
#define SGB_TEXT_EXPANDED(a) #a
#define SGB_TEXT(a) SGB_TEXT_EXPANDED(a)
#define SGB_WGMMA_START                                                                                      \
    "{.reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" SGB_TEXT(SGB_WGMMA_N)
#define SGB_WGMMA_NAMES " {" SGB_JOIN(SGB_NAMES_, SGB_WGMMA_N) "}, %0, %1, p"
#define SGB_WGMMA_LAYOUTS ", 1, 1, " SGB_JOIN(SGB_AFTER_, SGB_WGMMA_N) ";}"

// d = A B, or d += A B with `keep`, for 64 rows and 16 terms. d[4j + 2h + c] is column 8j + 2 (lane % 4) + c
// of row 16 warp + 8h + lane / 4. The inputs are bound as outputs only so that they come first.
template <int FORMAT, int LAYOUT_A, int LAYOUT_B>
SGB_INLINE void wgmma(float (&d)[SGB_WGMMA_N / 2], uint64_t a, uint64_t b, int keep) {
    if constexpr (FORMAT == SGB_TYPE_BF16)
        asm volatile(SGB_WGMMA_START "k16.f32.bf16.bf16" SGB_WGMMA_NAMES SGB_WGMMA_LAYOUTS
                     : "+l"(a), "+l"(b), "+r"(keep), SGB_JOIN(SGB_BINDS_, SGB_WGMMA_N)("+f")
                     : "n"(LAYOUT_A), "n"(LAYOUT_B));
    else
        asm volatile(SGB_WGMMA_START "k16.f32.f16.f16" SGB_WGMMA_NAMES SGB_WGMMA_LAYOUTS
                     : "+l"(a), "+l"(b), "+r"(keep), SGB_JOIN(SGB_BINDS_, SGB_WGMMA_N)("+f")
                     : "n"(LAYOUT_A), "n"(LAYOUT_B));
}

#define SGB_WGMMA_FROM_REGISTERS(types)                                                                      \
    "wgmma.mma_async.sync.aligned.m64n" SGB_TEXT(SGB_WGMMA_N) "k16.f32" types " {" SGB_JOIN(                 \
        SGB_NAMES_, SGB_WGMMA_N) "}, {%1, %2, " SGB_JOIN(SGB_AFTER_, SGB_WGMMA_N) "}, %0, 1, 1, 1, 0;"

// d += A B, for a K-major B and an A in the registers that mma.sync would take. They must not change until it
// ends.
template <int FORMAT>
SGB_INLINE void wgmma_from_registers(float (&d)[SGB_WGMMA_N / 2], uint32_t a0, uint32_t a1, uint32_t a2,
                                     uint32_t a3, uint64_t b) {
    if constexpr (FORMAT == SGB_TYPE_BF16)
        asm volatile(SGB_WGMMA_FROM_REGISTERS(".bf16.bf16")
                     : "+l"(b), "+r"(a0), "+r"(a1), SGB_JOIN(SGB_BINDS_, SGB_WGMMA_N)("+f")
                     : "r"(a2), "r"(a3));
    else
        asm volatile(SGB_WGMMA_FROM_REGISTERS(".f16.f16")
                     : "+l"(b), "+r"(a0), "+r"(a1), SGB_JOIN(SGB_BINDS_, SGB_WGMMA_N)("+f")
                     : "r"(a2), "r"(a3));
}

// Like wgmma(), for 256 bits of K-major rows: d counts those that are set in both.
SGB_INLINE void wgmma_and(uint32_t (&d)[SGB_WGMMA_N / 2], uint64_t a, uint64_t b, int keep) {
    asm volatile(SGB_WGMMA_START "k256.s32.b1.b1.and.popc" SGB_WGMMA_NAMES ";}"
                 : "+l"(a), "+l"(b), "+r"(keep), SGB_JOIN(SGB_BINDS_, SGB_WGMMA_N)("+r"));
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
SGB_INLINE void settle(float (&d)[SGB_WGMMA_N / 2]) {
#pragma unroll
    for (int i = 0; i < SGB_WGMMA_N / 2; i++)
        asm volatile("" : "+f"(d[i])::"memory");
}

SGB_INLINE void settle(uint32_t (&d)[SGB_WGMMA_N / 2]) {
#pragma unroll
    for (int i = 0; i < SGB_WGMMA_N / 2; i++)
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

SGB_INLINE uint64_t moved_descriptor(uint64_t descriptor, uint32_t bytes) {
    return (descriptor & ~0xFFFFFFFFULL) | ((uint32_t)descriptor + bytes / 16);
}
