// Elements as they lie in memory, and branches on their type.
#pragma once

#include "common/basics.cuh"

template <int VALUE>
struct Constant {
    static constexpr int value = VALUE;
};

// Calls body(Constant<type>()). That takes a branch only if TYPE leaves the format open.
template <int TYPE, class Body>
SGB_INLINE void with_format(int type, Body body) {
    if constexpr (TYPE != SGB_TYPE_16)
        body(Constant<TYPE>());
    else if (type == SGB_TYPE_BF16)
        body(Constant<SGB_TYPE_BF16>());
    else
        body(Constant<SGB_TYPE_F16>());
}

// Calls body(Constant<type>()).
template <class Body>
SGB_INLINE void with_type(int type, Body body) {
    if (type == SGB_TYPE_F32)
        body(Constant<SGB_TYPE_F32>());
    else
        with_format<SGB_TYPE_16>(type, body);
}

template <int TYPE>
SGB_INLINE uint32_t round_pair(float low, float high) {
    uint32_t pair;
    if constexpr (TYPE == SGB_TYPE_BF16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Of pairs of 16-bit elements. Each rounds once, which gives what rounding the f32 result would.
template <int TYPE>
SGB_INLINE uint32_t fused_pairs(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (TYPE == SGB_TYPE_BF16)
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

constexpr uint32_t PAIR_SIGNS = 0x80008000U;

template <int TYPE>
SGB_INLINE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return fused_pairs<TYPE>(a, b, PAIR_SIGNS);
}

template <int TYPE>
SGB_INLINE uint32_t add_pairs(uint32_t a, uint32_t b) {
    return fused_pairs<TYPE>(a, TYPE == SGB_TYPE_BF16 ? 0x3F803F80U : 0x3C003C00U, b);
}

// N consecutive elements as they lie in memory.
template <int TYPE, int N>
struct Packed {
    static constexpr int BYTES = N * (TYPE == SGB_TYPE_F32 ? 4 : 2);
    Vector<uint32_t, BYTES / 4> words;

    SGB_METHOD float operator[](int i) const {
        if constexpr (TYPE == SGB_TYPE_F32)
            return sgb_from_bits(words.at[i]);
        else if constexpr (TYPE == SGB_TYPE_BF16)
            return sgb_from_bits(i % 2 ? words.at[i / 2] & 0xFFFF0000U : words.at[i / 2] << 16);
        else
            return sgb_widen_f16((uint16_t)(words.at[i / 2] >> i % 2 * 16));
    }
};

template <int TYPE>
struct Packed<TYPE, 1> {
    Vector<uint16_t, TYPE == SGB_TYPE_F32 ? 2 : 1> halves;

    SGB_METHOD float operator[](int) const {
        if constexpr (TYPE == SGB_TYPE_F32)
            return *reinterpret_cast<const float *>(&halves);
        else
            return sgb_widen(TYPE, halves.at[0]);
    }
};

// Reads the first `bytes` of 16 from any even address, and nothing else. The rest is zero.
SGB_INLINE Chunk gather_chunk(uint64_t from, int bytes) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t low = 4 * i < bytes ? global_at<const uint16_t>(from + 4 * i) : 0;
        const uint32_t high = 4 * i + 2 < bytes ? global_at<const uint16_t>(from + 4 * i + 2) : 0;
        chunk.at[i] = low | high << 16;
    }
    return chunk;
}
