// Sums down a column, in QR's order, by a warp or by a whole block. A thread always has the same rows.
#pragma once

#include "arch/ptx.cuh"
#include "qr/reflector.h"

static_assert(SGB_QR_LANES == 32);

SGB_INLINE Real fold_lanes(Real value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        value += __shfl_xor_sync(~0U, value, distance);
    return value;
}

SGB_INLINE RealBits largest_of_lanes(RealBits size) {
    if constexpr (sizeof size == 4)
        return __reduce_max_sync(~0U, (uint32_t)size);
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        size = sgb_max(size, __shfl_xor_sync(~0U, size, distance));
    return size;
}

// With WHOLE_BLOCK, the warps take chunks in turn, and `exchange` has room for a value from each.
template <bool WHOLE_BLOCK>
struct Team {
    int rows;
    Real *exchange;

    SGB_INLINE int warps() { return WHOLE_BLOCK ? (int)blockDim.x / 32 : 1; }
    SGB_INLINE int warp() { return WHOLE_BLOCK ? (int)threadIdx.x / 32 : 0; }
    SGB_INLINE bool leads() { return warp() == 0 && lane_index() == 0; }
    SGB_METHOD int chunks() const { return ceil_div(rows, SGB_QR_CHUNK); }

    SGB_INLINE void sync() {
        if constexpr (WHOLE_BLOCK)
            __syncthreads();
        else
            __syncwarp();
    }

    template <int BATCH, class Load, class Use>
    SGB_INLINE void in_batches(int &row, int end, Load load, Use use) {
#pragma unroll 1
        for (; row + 32 * (BATCH - 1) < end; row += 32 * BATCH) {
            decltype(load(row)) loaded[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                loaded[i] = load(row + 32 * i);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                use(row + 32 * i, loaded[i]);
        }
    }

    // Calls use(row, load(row)) for this lane's rows of a chunk, from row `first` on, with several loads in
    // flight.
    template <class Load, class Use>
    SGB_METHOD void for_rows(int chunk, int first, Load load, Use use) const {
        const int end = sgb_min(rows, (chunk + 1) * SGB_QR_CHUNK);
        int row = sgb_max(chunk * SGB_QR_CHUNK, first & -32) + (int)lane_index();
        row += row < first ? 32 : 0;
        if constexpr (WHOLE_BLOCK)
            in_batches<16>(row, end, load, use);
        in_batches<4>(row, end, load, use);
        in_batches<1>(row, end, load, use);
    }

    // column[row] = value(row).
    template <class Value>
    SGB_METHOD void assign(Real *column, int first, Value value) const {
#pragma unroll 1
        for (int chunk = warp(); chunk < chunks(); chunk += warps())
            for_rows(chunk, first, value, [&](int row, Real result) { column[row] = sgb_settled(result); });
    }

    // Calls take(result) with of_chunk(chunk) for each chunk, in order.
    template <class OfChunk, class Take>
    SGB_METHOD void gather(OfChunk of_chunk, Take take) const {
#pragma unroll 1
        for (int first = 0; first < chunks(); first += warps()) {
            const Real own = of_chunk(sgb_min(first + warp(), chunks()));
            if constexpr (WHOLE_BLOCK) {
                if (lane_index() == 0)
                    exchange[warp()] = own;
                __syncthreads();
                for (int i = 0; i < sgb_min(warps(), chunks() - first); i++)
                    take(exchange[i]);
                __syncthreads();
            } else {
                take(own);
            }
        }
    }

    // Of the products of the pairs that factors(row) gives.
    template <class Factors>
    SGB_METHOD Real sum(int first, Factors factors) const {
        Real total = 0;
        gather(
            [&](int chunk) {
                Real chain = 0;
                for_rows(chunk, first, factors, [&](int, const Vector<Real, 2> &pair) {
                    chain = sgb_fma(pair.at[0], pair.at[1], chain);
                });
                return fold_lanes(chain);
            },
            [&](Real part) { total += part; });
        return total;
    }

    SGB_METHOD RealBits largest(const Real *column, int first) const {
        RealBits most = 0;
        gather(
            [&](int chunk) {
                RealBits size = 0;
                for_rows(
                    chunk, first, [&](int row) { return sgb_size_bits(column[row]); },
                    [&](int, RealBits bits) { size = sgb_max(size, bits); });
                return sgb_real_from(largest_of_lanes(size));
            },
            [&](Real part) { most = sgb_max(most, sgb_real_bits(part)); });
        return most;
    }
};

// A reflector of at most 32 HELD rows, in a warp's registers. A lane has rows lane, lane + 32 and so on.
template <int HELD>
struct ShortReflector {
    Real v[HELD], tau;
    bool takes_part[HELD];

    SGB_METHOD ShortReflector(const Real *packed, int j, int rows, Real its_tau) : tau(its_tau) {
#pragma unroll
        for (int i = 0, row = (int)lane_index(); i < HELD; i++, row += 32) {
            takes_part[i] = row >= j && row < rows;
            v[i] = takes_part[i] ? sgb_reflector_row(packed, j, row) : 0;
        }
    }

    SGB_METHOD void apply(Real (&column)[HELD], bool wanted = true) const {
        Real chain = 0;
#pragma unroll
        for (int i = 0; i < HELD; i++)
            chain = takes_part[i] ? sgb_fma(v[i], column[i], chain) : chain;
        const Real weight = tau * (fold_lanes(chain) + 0);
#pragma unroll
        for (int i = 0; i < HELD; i++)
            column[i] = wanted && takes_part[i] ? sgb_fma(-v[i], weight, column[i]) : column[i];
    }
};

// Calls body(Constant<HELD>()) for at most SGB_QR_SHORT rows.
template <class Body>
SGB_INLINE void with_rows_held(int rows, Body body) {
    if (rows <= 32)
        body(Constant<1>());
    else if (rows <= 64)
        body(Constant<2>());
    else
        body(Constant<SGB_QR_SHORT / 32>());
}
