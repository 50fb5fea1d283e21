// TMA: copies of boxes between a tensor map and shared memory.
#pragma once

#include "arch/barriers.cuh"
#include "arch/tensor_map.h"

// Issues `name`.RANKd`rest`, where `rest` is cut in two around the box. The other operands are %0 to %2.
// clang-format off
#define SGB_TMA_RANK(rank, places, name, before, after, ...) \
    if constexpr (RANK == (rank)) \
        asm volatile(name "." #rank "d" before "[%3, {" places "}]" after \
                     : : __VA_ARGS__, "l"(map), "r"(at[0]), "r"(at[1 % RANK]), "r"(at[2 % RANK]), "r"(at[3 % RANK]), \
                         "r"(at[4 % RANK]) : "memory");
#define SGB_TMA(...) \
    SGB_TMA_RANK(1, "%4", __VA_ARGS__) \
    SGB_TMA_RANK(2, "%4, %5", __VA_ARGS__) \
    SGB_TMA_RANK(3, "%4, %5, %6", __VA_ARGS__) \
    SGB_TMA_RANK(4, "%4, %5, %6, %7", __VA_ARGS__) \
    SGB_TMA_RANK(5, "%4, %5, %6, %7, %8", __VA_ARGS__)
// clang-format on

// The box of a tensor map that starts at these coordinates, innermost first.
template <int RANK>
struct Box {
    static_assert(RANK >= 1 && RANK <= SGB_MAX_MAP_RANK);
    const SgbTensorMap *map;
    int at[RANK];

    SGB_METHOD Box moved(int across, int down) const {
        Box box = *this;
        box.at[0] += across;
        box.at[1] += down;
        return box;
    }

    SGB_METHOD void load(uint32_t to, Barrier full) const {
        SGB_TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], ",
                ", [%1];", "r"(to), "r"(full.address), "n"(0))}

    // For what is read once, which is then the first to leave L2.
    SGB_METHOD void stream(uint32_t to, Barrier full) const {
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        SGB_TMA("cp.async.bulk.tensor",
                ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], ", ", [%1], %2;",
                "r"(to), "r"(full.address), "l"(policy))
    }

    // Into each block of the cluster whose bit is set, at the same addresses.
    SGB_METHOD void multicast(uint32_t to, Barrier full, uint16_t blocks) const {
        SGB_TMA("cp.async.bulk.tensor",
                ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], ",
                ", [%1], %2;", "r"(to), "r"(full.address), "h"(blocks))}

    // Asks for the box to be in L2. It is only a hint.
    SGB_METHOD void request() const {
        SGB_TMA("cp.async.bulk.prefetch.tensor", ".L2.global ", ";", "n"(0), "n"(0), "n"(0))}

    SGB_METHOD void store(uint32_t from) const {
        SGB_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group ",
                ", [%0]; cp.async.bulk.commit_group;", "r"(from), "n"(0), "n"(0))}

    // TMA's addition equals add.rn.f32, subnormals and NaN included.
    SGB_METHOD void add(uint32_t from) const {
        SGB_TMA("cp.reduce.async.bulk.tensor", ".global.shared::cta.add.bulk_group ",
                ", [%0]; cp.async.bulk.commit_group;", "r"(from), "n"(0), "n"(0))
    }
};

// A ragged map lets a box end at any row of a matrix. Its second dimension has SGB_RAGGED_ROWS rows, its
// third steps one row at a time, and its fourth goes back by SGB_RAGGED_ROWS rows, through a product that
// wraps around. Its base cannot go back instead: a box that lacks rows faults unless the base is mapped.
struct Ragged {
    int skipped, end; // the second and third coordinates
};

// For a box of ROWS rows. Those from `end` on are loaded as zeros, and are not stored.
template <int ROWS>
SGB_INLINE Ragged ragged(int first, int end) {
    const int count = sgb_between(end - first, 0, ROWS);
    return {SGB_RAGGED_ROWS - count, sgb_min(first + count, end)};
}

// In a map of matrices, or in a ragged one.
template <bool RAGGED>
SGB_INLINE auto box_at(const SgbTensorMap *map, int first, int second, int third) {
    if constexpr (RAGGED)
        return Box<4>{map, {first, second, third, SGB_RAGGED_ROWS}};
    else
        return Box<3>{map, {first, second, third}};
}

// Copies bytes as they lie, in multiples of 16.
SGB_INLINE void load_bytes(uint32_t to, uint64_t from, uint32_t bytes, Barrier full) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(to), "l"(from), "r"(bytes), "r"(full.address)
                 : "memory");
}

SGB_INLINE void request_map(const SgbTensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Waits until all but PENDING of this thread's stores have read their shared memory.
template <int PENDING>
SGB_INLINE void await_stores_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

SGB_INLINE void await_stores_written() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Orders this warp's ordinary loads and stores of shared memory before what TMA does there next. So it comes
// before a store by TMA, and between threads' reads of a stage and its refill: on either side of the release.
SGB_INLINE void fence_for_tma() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
}

// Stores four 8x8 matrices of 16-bit pairs, as mma leaves them. Lanes 8i to 8i + 7 name the rows of matrix i.
SGB_INLINE void store_matrices(uint32_t row, uint32_t first, uint32_t second, uint32_t third,
                               uint32_t fourth) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row), "r"(first), "r"(second), "r"(third), "r"(fourth)
                 : "memory");
}
