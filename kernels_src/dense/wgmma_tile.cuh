// The main loop of a warpgroup that multiplies 16-bit stages.
#pragma once

#include "dense/persistent.cuh"

struct Multiplier : Block {
    using Block::Block;
    float chains[SLABS][SGB_TILE_N / 2] = {}; // left undefined, they make NVRTC 12.1 serialise wgmma

    SGB_INLINE void yield_tensor_cores(int side) {
        if (SIDES > 1)
            NamedBarrier<256>{1 + side}.arrive();
    }

    template <int FORMAT, class A, class B>
    SGB_METHOD void multiply(const A &a, const B &b, int steps, int first_row, int side) {
        int previous = 0, step = 0;
#pragma unroll 1
        do {
            const uint64_t a_tile = a.descriptor(start(ring.stage), first_row),
                           b_tile = b.descriptor(start(ring.stage) + a_bytes(), 0);
            ring.await_full();
            begin_wgmma();
#pragma unroll
            for (int term = 0; term < SGB_TILE_K; term += 16)
#pragma unroll
                for (int slab = 0; slab < SLABS; slab++)
                    wgmma<FORMAT, A::LAYOUT, B::LAYOUT>(chains[slab], a.moved(a_tile, 64 * slab, term),
                                                        b.moved(b_tile, 0, term),
                                                        step | term | SGB_CONTINUES);
            commit_wgmma();
            await_wgmma<1>();
            release(previous, step > 0);
            previous = ring.stage;
            ring.advance();
        } while (++step < steps);
        yield_tensor_cores(side);
        await_wgmma<0>();
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
            settle(chains[slab]);
        release(previous, true);
    }
};
