// Turns codes in registers into pairs of weights. A weight is its code times its scale in f32, rounded to
// FORMAT.
#pragma once

#include "arch/ptx.cuh"
#include "quantized/codes.h"

template <int FORMAT>
SGB_INLINE uint32_t scaled_e4m3_pair(uint16_t codes, float scale) {
    uint32_t halves;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
    constexpr float UNIT = 1.0F;
#else
    // A code's bits, placed as an f16's, give its value over 256. The NaN code carries into the exponent's
    // top bit.
    const uint32_t spread = permuted(codes, 0, 0x1404), sizes = spread >> 1 & 0x3F803F80;
    halves = (spread & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000);
    constexpr float UNIT = 256.0F;
#endif
    const Packed<SGB_TYPE_F16, 2> values{{{halves}}};
    return round_pair<FORMAT>(values[0] * UNIT * scale, values[1] * UNIT * scale);
}

// An E2M1 group has only eight magnitudes. They are rounded once, and each code picks its two bytes from
// them.
struct Magnitudes {
    uint32_t low[2], high[2];

    template <int FORMAT>
    SGB_METHOD void rescale(float scale) {
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            const auto weight = [&](uint32_t i) { return sgb_decode(SGB_CODE_E2M1, 4 * half + i) * scale; };
            const uint32_t first = round_pair<FORMAT>(weight(0), weight(1)),
                           second = round_pair<FORMAT>(weight(2), weight(3));
            low[half] = permuted(first, second, 0x6420);
            high[half] = permuted(first, second, 0x7531);
        }
    }

    // Selects byte lane % 4 of two words.
    SGB_INLINE uint32_t own_bytes() {
        return pinned(0x40 + lane_index() % 4 * 0x11);
    }

    // Gives the lane's two pairs of a step, whose codes are two words.
    SGB_METHOD void decode(uint32_t &first, uint32_t &second, const uint32_t *words, uint32_t own) const {
        const uint32_t codes = permuted(words[0], words[1], own); // the lane's four, in the low half
        const uint32_t sizes = codes & 0x7777, signs = permuted(codes << 4, codes, 0x5140) & 0x80808080;
        const uint32_t lows = permuted(low[0], low[1], sizes),
                       highs = permuted(high[0], high[1], sizes) ^ signs;
        first = permuted(lows, highs, 0x5140);
        second = permuted(lows, highs, 0x7362);
    }
};
