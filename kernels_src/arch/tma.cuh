// Wrappers for Hopper's barriers, clusters and TMA.
#pragma once

#include "arch/ptx.cuh"
#include "dense/args.h"

struct Barrier {
    uint32_t address;

    SGB_METHOD void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }

    SGB_METHOD void await(uint32_t parity) const {
        asm volatile(
            "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
            :
            : "r"(address), "r"(parity)
            : "memory");
    }

    SGB_METHOD void expect(uint32_t bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(address), "r"(bytes)
                     : "memory");
    }

    SGB_METHOD void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    // Arrives once this thread's cp.async copies so far have landed.
    SGB_METHOD void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }

    // Arrives at this barrier's twin in block `rank` of the cluster.
    SGB_METHOD void arrive_at(uint32_t rank) const {
        asm volatile(
            "{.reg .b32 r; mapa.shared::cluster.u32 r, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [r];}"
            :
            : "r"(address), "r"(rank)
            : "memory");
    }
};

SGB_INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

SGB_INLINE void sync_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The box of a tensor map that starts at these coordinates.
struct Box {
    const SgbTensorMap *map;
    int inner, outer, matrix;

    SGB_METHOD Box moved(int across, int down) const { return {map, inner + across, outer + down, matrix}; }

    SGB_METHOD void load(uint32_t to, Barrier full) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4}], [%5];"
                     :
                     : "r"(to), "l"(map), "r"(inner), "r"(outer), "r"(matrix), "r"(full.address)
                     : "memory");
    }

    SGB_METHOD void load_for_pair(uint32_t to, Barrier full) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
                     :
                     : "r"(to), "l"(map), "r"(inner), "r"(outer), "r"(matrix), "r"(full.address),
                       "h"((uint16_t)3)
                     : "memory");
    }

    // Asks for the box to be in L2. It is only a hint.
    SGB_METHOD void request() const {
        asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                     :
                     : "l"(map), "r"(inner), "r"(outer), "r"(matrix));
    }

    SGB_METHOD void store(uint32_t from) const {
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                     "cp.async.bulk.commit_group;"
                     :
                     : "l"(map), "r"(inner), "r"(outer), "r"(matrix), "r"(from)
                     : "memory");
    }

    // TMA's addition equals add.rn.f32, subnormals and NaN included.
    SGB_METHOD void add(uint32_t from) const {
        asm volatile(
            "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
            "cp.async.bulk.commit_group;"
            :
            : "l"(map), "r"(inner), "r"(outer), "r"(matrix), "r"(from)
            : "memory");
    }
};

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

// Makes this warp's writes to shared memory visible to TMA.
SGB_INLINE void publish_to_tma() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
}

// One lane of the warp, always the same one. The compiler knows that it is alone.
SGB_INLINE bool elected() {
    uint32_t chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen != 0;
}
