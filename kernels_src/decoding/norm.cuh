// A row of 16-bit numbers in shared memory, and its RMS norm. THREADS threads work together.
#pragma once

#include "arch/barriers.cuh"
#include "common/packed.cuh"
#include "decoding/project.h"

// The norm's weight follows the row's chunks of eight.
template <int THREADS = SGB_NORM_THREADS>
struct Resident {
    const SgbRowArgs &args;
    const int chunks; // which are zeros from the row's end on
    const int whole = (int)args.length / 8;

    SGB_INLINE uint32_t at(int chunk) { return shared_start() + SGB_RESIDENT_AT + 16 * chunk; }

    SGB_METHOD int weight_chunks() const {
        return args.weight ? whole * sgb_type_size(args.parameter_type) / 2 : 0;
    }
    SGB_METHOD uint32_t end() const { return at(chunks + weight_chunks()); }

    SGB_METHOD void load_weight() const {
        const int count = weight_chunks();
#pragma unroll 1
        for (int chunk = (int)threadIdx.x; chunk < count; chunk += THREADS)
            copy_chunk_or_zeros(at(chunks + chunk), args.weight + 16ULL * chunk, true);
    }

    SGB_METHOD void load_row(uint64_t from) const {
#pragma unroll 1
        for (int chunk = (int)threadIdx.x; chunk < chunks; chunk += THREADS)
            copy_chunk_or_zeros(at(chunk), from + 16ULL * sgb_min(chunk, whole - 1), chunk < whole);
        commit_copies();
        await_copies<0>();
    }

    // With the weight, which need not wait for the last kernel if it is `settled`.
    SGB_METHOD void load(uint64_t from, bool settled) const {
        if (!settled)
            pdl_wait_alone();
        load_weight();
        pdl_wait_alone();
        load_row(from);
    }

    // The squares of the chunks from `chunk` on that are a multiple of APART away, below END.
    template <int FORMAT, int APART, int END>
    SGB_METHOD Vector<float, 8> fold(int chunk) const {
        Vector<float, 8> sums;
        if constexpr (APART == END) {
            const Packed<FORMAT, 8> x = {chunk < whole ? shared_at<Chunk>(at(chunk)) : Chunk{}};
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums.at[i] = x[i] * x[i];
        } else {
            sums = fold<FORMAT, 2 * APART, END>(chunk);
            const Vector<float, 8> odd = fold<FORMAT, 2 * APART, END>(chunk + APART);
#pragma unroll
            for (int i = 0; i < 8; i++)
                sums.at[i] += odd.at[i];
        }
        return sums;
    }

    // A warp sums them all, on the pairwise tree.
    template <int FORMAT>
    SGB_METHOD float sum_squares() const {
        const int lane = (int)lane_index();
        Vector<float, 8> sums = whole <= 128   ? fold<FORMAT, 32, 128>(lane)
                                : whole <= 512 ? fold<FORMAT, 32, 512>(lane)
                                               : fold<FORMAT, 32, 1024>(lane);
#pragma unroll
        for (int i = 0; i < 5 * 8; i++)
            sums.at[i % 8] += __shfl_xor_sync(~0U, sums.at[i % 8], 16 >> i / 8);
        const float *at = sums.at;
        return ((at[0] + at[4]) + (at[2] + at[6])) + ((at[1] + at[5]) + (at[3] + at[7]));
    }

    SGB_METHOD void read_weights(int chunk, float (&weights)[8]) const {
        with_type(args.parameter_type, [&](auto type) {
            using Eight = Packed<type.value, 8>;
            const uint32_t from = at(chunks) + Eight::BYTES * chunk;
            Eight packed;
#pragma unroll
            for (int i = 0; i < Eight::BYTES / 16; i++)
                reinterpret_cast<Chunk *>(&packed)[i] = shared_at<Chunk>(from + 16 * i);
#pragma unroll
            for (int i = 0; i < 8; i++)
                weights[i] = packed[i];
        });
    }

    template <int FORMAT>
    SGB_METHOD Chunk normalised(int chunk, const SgbRowState &state) const {
        const Packed<FORMAT, 8> x = {shared_at<Chunk>(at(chunk))};
        float weights[8];
        Chunk pairs;
        read_weights(chunk, weights);
        with_type(args.normalised_type, [&](auto type) {
            const auto result = [&](int i) {
                return sgb_row_result(SGB_RMS, type.value, &args, &state, {x[i], 0.0F, weights[i]}, 0.0F);
            };
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs.at[i] = round_pair<FORMAT>(result(2 * i), result(2 * i + 1));
        });
        return pairs;
    }

    // Calls store(chunk, results) for the normalised row. Every warp finds the scale for itself.
    template <int FORMAT, class Store>
    SGB_METHOD void normalise(Store store) const {
        const NamedBarrier<THREADS> team = {1};
        SgbRowState state = {};
        team.sync();
        sgb_row_end_pass(SGB_RMS, 0, &args, sum_squares<FORMAT>(), &state);
        team.sync();
#pragma unroll 1
        for (int chunk = (int)threadIdx.x; chunk < whole; chunk += THREADS)
            store(chunk, normalised<FORMAT>(chunk, state));
    }
};
