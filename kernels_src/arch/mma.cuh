// ldmatrix and mma.sync.
#pragma once

#include "arch/ptx.cuh"

// The least of a Tile that read_matrices() needs.
template <bool ALONG_ROWS>
struct Terms {
    static constexpr bool K_MAJOR = ALONG_ROWS;
};

template <class Tile, int COUNT>
SGB_INLINE void read_matrices(uint32_t *to, uint32_t from) {
    if constexpr (COUNT == 4 && Tile::K_MAJOR)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from));
    else if constexpr (COUNT == 4)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "r"(from));
    else if constexpr (Tile::K_MAJOR)
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1])
                     : "r"(from));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(to[0]), "=r"(to[1])
                     : "r"(from));
}

// Reads a warp's EXTENT rows of A or columns of B, 16 at a time as four 8x8 matrices (or 8 as two).
template <class Tile, int EXTENT>
struct Reader {
    static constexpr int BLOCKS = ceil_div(EXTENT, 16), SPAN = power_of_two_in(Tile::ROW_BYTES, 128);
    // Within the swizzle's span, moving along a row is an exclusive or, provided that the move and the
    // start share no bit. Where they might, each block has a start of its own.
    static constexpr bool ONE_START = Tile::K_MAJOR || (EXTENT & (EXTENT - 1)) == 0;
    uint32_t starts[ONE_START ? 1 : BLOCKS];

    // Lanes 8i to 8i + 7 each name one row of matrix i, whose corner is at (index, term).
    SGB_METHOD Reader(uint32_t tile, uint32_t index, uint32_t term) {
        const uint32_t row = lane_index() % 8;
#pragma unroll
        for (int i = 0; i < (ONE_START ? 1 : BLOCKS); i++)
            starts[i] = pinned(
                tile + (Tile::K_MAJOR ? Tile::at(index + row, term) : Tile::at(index + 16 * i, term + row)));
    }

    SGB_METHOD void read(uint32_t *to, uint32_t stage, int slice) const {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            const uint32_t distance = Tile::at(ONE_START ? 16 * i : 0, 16 * slice), within = distance % SPAN;
            const uint32_t from = ((starts[ONE_START ? 0 : i] + stage) ^ within) + (distance - within);
            read_matrices<Tile, (EXTENT > 8 ? 4 : 2)>(to + 4 * i, from);
        }
    }
};

template <int FORMAT>
SGB_INLINE void mma_16x8x16(float *d, const uint32_t *a, const uint32_t *b) {
    if constexpr (FORMAT == SGB_TYPE_BF16)
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    else
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
                     " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The corners of the four matrices that a lane names a row of.
SGB_INLINE uint32_t odd_eight() {
    return lane_index() / 8 % 2 * 8;
}
SGB_INLINE uint32_t upper_eight() {
    return lane_index() / 16 * 8;
}

// The reverse of read_matrices() for four: lanes 8i to 8i + 7 name the rows of matrix i.
template <bool TRANSPOSED>
SGB_INLINE void write_matrices(uint32_t row, const uint32_t *from) {
#if __CUDA_ARCH__ >= 900
    if constexpr (TRANSPOSED)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(row), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                     : "memory");
    else
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(row), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                     : "memory");
#else
#pragma unroll
    for (int i = 0; i < 4; i++) {
        uint32_t pair = from[i];
        if constexpr (TRANSPOSED)
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
        shared_at<uint32_t>(__shfl_sync(~0U, row, 8 * i + (int)lane_index() / 4) + lane_index() % 4 * 4) =
            pair;
    }
#endif
}
