// The ring of stages between a producer and its consumers. Each stage has two barriers: `full` completes when
// its data has landed, and `empty` when the consumers have let go of it. Every warp keeps its own place.
#pragma once

#include "arch/barriers.cuh"

// With STAGES of 0 their number is given when the kernel runs.
template <int STAGES = 0>
struct Ring {
    static constexpr int BARRIER_BYTES = 16; // for each stage
    uint32_t barriers;
    int given_stages = STAGES;
    int stage = 0;
    uint32_t parity = 0;

    SGB_METHOD int stages() const { return STAGES ? STAGES : given_stages; }
    SGB_METHOD Barrier full(int index) const { return {barriers + BARRIER_BYTES * index}; }
    SGB_METHOD Barrier empty(int index) const { return {barriers + BARRIER_BYTES * index + 8}; }
    SGB_METHOD Barrier full() const { return full(stage); }
    SGB_METHOD Barrier empty() const { return empty(stage); }

    // The whole block calls it, and then synchronises. The counts are of arrivals at each barrier. Warps
    // share the stages out, because the lanes of one would take turns.
    SGB_METHOD void init(int producers, int consumers) const {
#pragma unroll 1
        for (int index = warp_index(); index < stages(); index += (int)blockDim.x / 32)
            if (lane_index() == 0) {
                full(index).init(producers);
                empty(index).init(consumers);
            }
        publish_barriers();
    }

    SGB_METHOD void await_full() const {
        full().await(parity);
    }

    // On the first lap it returns at once.
    SGB_METHOD void await_empty() const {
        empty().await(parity ^ 1);
    }

    SGB_METHOD void advance() {
        if (++stage == stages()) {
            stage = 0;
            parity ^= 1;
        }
    }

    // For the producer: waits until the consumers have let go of every stage.
    SGB_METHOD void drain() {
#pragma unroll 1
        for (int i = 0; i < stages(); i++, advance())
            await_empty();
    }

    SGB_METHOD Ring next() const {
        Ring ring = *this;
        ring.advance();
        return ring;
    }

    // Passes stages that other consumers take.
    SGB_METHOD void skip(int count) {
        const uint32_t position = stage + count;
        parity ^= position / stages() % 2;
        stage = (int)(position % stages());
    }
};
