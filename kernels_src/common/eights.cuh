// Runs of up to eight elements whose type is known only when the kernel runs. Loading and widening are apart,
// so that several loads can be in flight.
//
// A count may be any number, so do not clamp an int to 8 for it. CUDA 13.0's assembler merges such a clamp
// with the test for a whole run (a VIMNMX that sets a predicate), and short runs are then read whole.
#pragma once

#include "common/packed.cuh"

using Floats = float[8];

// What is known of a run. A whole one is aligned, dense, and not cut short, though it may be absent.
enum Layout { ANY_RUN, WHOLE_RUN, SPREAD_RUN };

template <Layout LAYOUT>
SGB_INLINE bool is_whole(uint64_t start, int64_t step, int size, int count) {
    return LAYOUT == ANY_RUN ? count >= 8 && start % 16 == 0 && step == size : LAYOUT == WHOLE_RUN;
}

// With WORDS of 4, the type has 16 bits.
template <int WORDS = 8>
struct Eight {
    alignas(16) uint32_t words[WORDS];

    // They lie `step` bytes apart. Those from `count` on are +0.
    template <Layout LAYOUT = ANY_RUN>
    SGB_METHOD void load(int type, uint64_t from, int64_t step, int count) {
        const bool wide = WORDS == 8 && type == SGB_TYPE_F32;
        if (LAYOUT != ANY_RUN && count <= 0) {
            *this = {};
        } else if (is_whole<LAYOUT>(from, step, wide ? 4 : 2, count)) {
            reinterpret_cast<Chunk &>(words[0]) = global_at<const Chunk>(from);
            if (wide)
                reinterpret_cast<Chunk &>(words[WORDS - 4]) = global_at<const Chunk>(from + 16);
        } else if (wide) {
#pragma unroll
            for (int i = 0; i < WORDS; i++, from += step)
                words[i] = i < count ? global_at<const uint32_t>(from) : 0;
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++, from += 2 * step)
                words[i] = (2 * i < count ? global_at<const uint16_t>(from) : 0U) |
                           (2 * i + 1 < count ? global_at<const uint16_t>(from + step) : 0U) << 16;
        }
    }

    SGB_METHOD void widen(int type, Floats &values) const {
        if (WORDS == 8 && type == SGB_TYPE_F32) {
#pragma unroll
            for (int i = 0; i < WORDS; i++)
                values[i] = sgb_from_bits(words[i]);
        } else {
            with_format<SGB_TYPE_16>(type, [&](auto format) {
                const Packed<format.value, 8> packed = {{{words[0], words[1], words[2], words[3]}}};
#pragma unroll
                for (int i = 0; i < 8; i++)
                    values[i] = packed[i];
            });
        }
    }
};

template <Layout LAYOUT = ANY_RUN>
SGB_INLINE void load_eight(int type, uint64_t from, int64_t step, int count, Floats &values) {
    Eight<> run;
    run.load<LAYOUT>(type, from, step, count);
    run.widen(type, values);
}

// Rounds and writes the first `count`.
template <Layout LAYOUT = ANY_RUN>
SGB_INLINE void store_eight(int type, uint64_t to, int64_t step, int count, const Floats &values) {
    const bool whole = is_whole<LAYOUT>(to, step, sgb_type_size(type), count);
    if (type == SGB_TYPE_F32 && whole) {
        global_at<Four>(to) = {values[0], values[1], values[2], values[3]};
        global_at<Four>(to + 16) = {values[4], values[5], values[6], values[7]};
    } else if (type == SGB_TYPE_F32) {
#pragma unroll
        for (int i = 0; i < 8; i++, to += step)
            if (i < count)
                global_at<float>(to) = values[i];
    } else {
        Chunk pairs;
        with_format<SGB_TYPE_16>(type, [&](auto format) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs.at[i] = round_pair<format.value>(values[2 * i], values[2 * i + 1]);
        });
        if (whole) {
            global_at<Chunk>(to) = pairs;
            return;
        }
#pragma unroll
        for (int i = 0; i < 8; i++, to += step)
            if (i < count)
                global_at<uint16_t>(to) = (uint16_t)(pairs.at[i / 2] >> i % 2 * 16);
    }
}
