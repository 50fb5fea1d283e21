// How warps wait for each other and share out their work. Most of it needs Hopper.
#pragma once

#include "arch/ptx.cuh"

// An mbarrier in shared memory. sm_80 lacks expect() and arrive_at().
struct Barrier {
    uint32_t address;

    SGB_METHOD void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
    }

    SGB_METHOD void await(uint32_t parity) const {
        asm volatile(
#if __CUDA_ARCH__ >= 900
            "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
#else
            "{.reg .pred p; AGAIN: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @!p nanosleep.u32 "
            "20; @!p bra AGAIN;}"
#endif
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
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// It orders only what publish_barriers() did.
SGB_INLINE void sync_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// One of the block's 16 named barriers, for THREADS threads. __syncthreads() is number 0.
template <int THREADS>
struct NamedBarrier {
    int number;

    SGB_METHOD void arrive() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
    }
    SGB_METHOD void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory"); }
};

// A whole warpgroup gives registers up, or takes them, until each thread has COUNT.
template <int COUNT>
SGB_INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
SGB_INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// One lane of the warp, always the same one. The compiler knows that it is alone.
SGB_INLINE bool elected() {
    uint32_t chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen != 0;
}
