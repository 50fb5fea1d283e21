// Runs of consecutive elements that one thread moves, 16 bytes at a time where their address allows.
#pragma once

#include "common/packed.cuh"

// N elements as they lie in memory.
template <int TYPE, int N>
struct ElementRun {
    static constexpr int SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2, PER_CHUNK = 16 / SIZE, CHUNKS = N / PER_CHUNK;
    Packed<TYPE, PER_CHUNK> chunks[CHUNKS];

    // Reads `count` elements, and takes the rest as +0.
    SGB_METHOD void load(uint64_t from, int count) {
        if (count == N && from % 16 == 0) {
#pragma unroll
            for (int i = 0; i < CHUNKS; i++)
                chunks[i].words = global_at<const Chunk>(from + 16 * i);
        } else {
#pragma unroll
            for (int i = 0; i < CHUNKS; i++)
                chunks[i].words = gather_chunk(from + 16 * i, count * SIZE - 16 * i);
        }
    }

    SGB_METHOD float operator[](int i) const {
        return chunks[i / PER_CHUNK][i % PER_CHUNK];
    }

    // Of a NaN too, which widening may lose.
    SGB_METHOD uint32_t sign_bit(int i) const {
        return chunks[i / PER_CHUNK].words.at[i % PER_CHUNK * SIZE / 4] >>
                   (SIZE == 2 && i % 2 == 0 ? 15 : 31) &
               1;
    }
};

// Rounds and writes the first `count` values.
template <int TYPE, int N>
SGB_INLINE void store_run(uint64_t to, const float (&values)[N], int count) {
    constexpr int SIZE = TYPE == SGB_TYPE_F32 ? 4 : 2;
    if (count == N && to % 16 == 0) {
#pragma unroll
        for (int i = 0; i < N; i += 16 / SIZE) {
            Chunk chunk;
#pragma unroll
            for (int j = 0; j < 4; j++)
                if constexpr (TYPE == SGB_TYPE_F32)
                    chunk.at[j] = sgb_round_f32(values[i + j]);
                else
                    chunk.at[j] = round_pair<TYPE>(values[i + 2 * j], values[i + 2 * j + 1]);
            global_at<Chunk>(to + i * SIZE) = chunk;
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (i < count)
                sgb_store(TYPE, to + i * SIZE, values[i]);
    }
}

// The first `count` of the bytes of a Word at any address. The rest are zero.
template <class Word>
SGB_INLINE Word load_bytes(uint64_t from, int count) {
    if (count >= (int)sizeof(Word) && from % sizeof(Word) == 0)
        return global_at<const Word>(from);
    Word word = 0;
#pragma unroll 1
    for (int i = 0; i < sgb_min(count, (int)sizeof(Word)); i++)
        word |= (Word)global_at<const unsigned char>(from + i) << 8 * i;
    return word;
}

template <int WORDS>
SGB_INLINE void store_bytes(uint64_t to, const Vector<uint32_t, WORDS> &words, int count) {
    if (count == 4 * WORDS && to % (4 * WORDS) == 0) {
        global_at<Vector<uint32_t, WORDS>>(to) = words;
        return;
    }
#pragma unroll
    for (int i = 0; i < 4 * WORDS; i++)
        if (i < count)
            global_at<unsigned char>(to + i) = (unsigned char)(words.at[i / 4] >> i % 4 * 8);
}
