// Quantises a row in shared memory, after its RMS norm if it has one. THREADS threads work together.
#pragma once

#include "decoding/norm.cuh"
#include "fp8/encoding.cuh"

template <int FORMAT, int THREADS>
struct Row {
    const Resident<THREADS> x; // with whole runs for every warp
    uint32_t partials;         // a float for each thread

    // The squares of the elements from `first` on that are a multiple of APART away, below END, in pairs.
    template <int APART, int END>
    SGB_METHOD Vector<float, 2> fold(int first) const {
        if constexpr (APART >= END) {
            const Packed<FORMAT, 2> pair = {
                {{first < RUN * x.whole ? shared_at<uint32_t>(x.at(0) + 2 * first) : 0}}};
            return {{pair[0] * pair[0], pair[1] * pair[1]}};
        } else {
            const Vector<float, 2> even = fold<2 * APART, END>(first),
                                   odd = fold<2 * APART, END>(first + APART);
            return {{even.at[0] + odd.at[0], even.at[1] + odd.at[1]}};
        }
    }

    template <int APART>
    SGB_METHOD float fold_partials(int first) const {
        if constexpr (APART == 2 * THREADS)
            return shared_at<float>(partials + 4 * first);
        else
            return fold_partials<2 * APART>(first) + fold_partials<2 * APART>(first + APART);
    }

    // On the pairwise tree.
    SGB_METHOD float sum_squares() const {
        const NamedBarrier<THREADS> team = {1};
        const int first = 2 * (int)threadIdx.x;
        team.sync();
        shared_at<Vector<float, 2>>(partials + 4 * first) =
            x.whole <= 512 ? fold<2 * THREADS, 4096>(first) : fold<2 * THREADS, 8192>(first);
        team.sync();
        float sum = fold_partials<32>((int)lane_index());
#pragma unroll
        for (int distance = 16; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(~0U, sum, distance);
        return sum;
    }

    // Calls store(chunk, values, coded), and gives the norm's scale.
    template <int UNROLLED, class Store>
    SGB_METHOD float encode(Store store) const {
        SgbRowState state = {};
        if (x.args.weight)
            sgb_row_end_pass(SGB_RMS, 0, &x.args, sum_squares(), &state);
#pragma unroll UNROLLED
        for (int chunk = (int)threadIdx.x; chunk < x.chunks; chunk += THREADS) {
            Packed<FORMAT, RUN> values = {shared_at<Chunk>(x.at(chunk))};
            if (x.args.weight && chunk < x.whole)
                values.words = x.template normalised<FORMAT>(chunk, state);
            store(chunk, values.words, CodedRun(values));
        }
        return state.scale;
    }
};
