// The epilogue of the wgmma backend. Each warp sends its rows out through a ring of small buffers,
// by TMA where the planner allows it and by the general epilogue otherwise.
#pragma once

#include "arch/tma.cuh"
#include "dense/epilogue.cuh"

// A warp has 16 rows of each of SLABS slabs of 64 rows, and COLUMNS columns. Without ANY_STORE the planner
// never asks for the general epilogue. With RAGGED the output's map is a ragged one.
template <int SLABS, int COLUMNS, int BUFFERS, bool ANY_STORE, bool RAGGED = false>
struct TmaEpilogue {
    using Chains = float[SLABS][COLUMNS / 2];
    using Part = Piece<16, power_of_two_in(COLUMNS, 32)>;
    static constexpr int NARROW_COLUMNS = power_of_two_in(COLUMNS, 64); // in a buffer of 16-bit results

    const SgbTmaGemmArgs &args;
    uint32_t buffers;
    int next = 0;
    int end = 0;                       // with RAGGED, of the rows that are written
    float bias[ceil_div(COLUMNS, 32)]; // beta C for columns lane, lane + 32 and so on

    SGB_METHOD bool scales(const Destination &to) const {
        return args.store == SGB_STORE_COPY && to.first_segment && (to.args.c.base || to.args.alpha != 1.0F);
    }

    // Call it before store().
    SGB_METHOD void fetch_bias(const Destination &to) {
        const SgbView &c = to.args.c;
#pragma unroll
        for (float &start : bias)
            start = 0.0F;
        if (!scales(to) || !c.base)
            return;
#pragma unroll
        for (int i = 0; i < ceil_div(COLUMNS, 32); i++) {
            const int64_t column = sgb_min(to.column + 32 * i + lane_index(), to.args.n - 1);
            bias[i] = to.args.beta * sgb_load(c.type, sgb_address(&c, to.matrix, 0, column));
        }
    }

    SGB_METHOD void store(Chains &chains, const Destination &to) {
        if constexpr (ANY_STORE)
            if (args.store == SGB_STORE_GENERAL) {
                const Part piece{buffers};
                store_pieces<SLABS, COLUMNS / Part::COLUMNS, 64>(piece, to, [&](int slab, int across) {
                    put(piece, chains[slab], across * Part::COLUMNS);
                });
                return;
            }
        // Otherwise the formula leaves a chain as it is: tensor cores never return -0.
        if (scales(to))
            scale(chains, to.args.alpha);
        copy(chains, to);
    }

    // By TMA, with no addend and no scaling.
    SGB_METHOD void copy(const Chains &chains, const Destination &to) {
        if (to.args.out.type == SGB_TYPE_F32)
            copy_wide(chains, to);
        else
            copy_narrow(chains, to);
    }

    // Shared memory must outlive the stores that read it.
    SGB_METHOD void finish() const {
        if (elected())
            await_stores_read<0>();
    }

  private:
    SGB_INLINE void put(const Part &piece, const float *chains, int column) {
#pragma unroll
        for (int j = 0; j < Part::COLUMNS; j += 8)
            piece.put_fragment(j, chains + (column + j) / 2);
    }

    template <int FORMAT>
    SGB_INLINE void put_narrow(uint32_t buffer, const float *d) {
#pragma unroll
        for (int j = 0; j < NARROW_COLUMNS; j += 16, d += 8) {
            const uint32_t row =
                swizzled<NARROW_COLUMNS * 2>(lane_index() % 16, 2 * j + lane_index() / 16 * 16);
            store_matrices(buffer + row, round_pair<FORMAT>(d[0], d[1]), round_pair<FORMAT>(d[2], d[3]),
                           round_pair<FORMAT>(d[4], d[5]), round_pair<FORMAT>(d[6], d[7]));
        }
    }

    SGB_METHOD void scale(Chains &chains, float alpha) const {
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i++) {
            const int j = i / 2, odd = i % 2;
            const float start = __shfl_sync(~0U, bias[j / 4], j % 4 * 8 + lane_index() % 4 * 2 + odd);
#pragma unroll
            for (int row = 0; row < 2 * SLABS; row++) {
                float &chain = chains[row / 2][4 * j + row % 2 * 2 + odd];
                chain = fmaf(alpha, chain, start);
            }
        }
    }

    SGB_METHOD uint32_t free_buffer() {
        const uint32_t buffer = buffers + next * SGB_TMA_PIECE_BYTES;
        next = next + 1 == BUFFERS ? 0 : next + 1;
        if (elected())
            await_stores_read<BUFFERS - 1>();
        __syncwarp();
        return buffer;
    }

    SGB_METHOD auto box(const Destination &to, int slab, int column) const {
        const int row = (int)to.row + 64 * slab;
        const Ragged rows = RAGGED ? ragged<16>(row, end) : Ragged{row, (int)to.matrix};
        return box_at<RAGGED>(&args.out_map, (int)to.column + column, rows.skipped, rows.end);
    }

    SGB_METHOD void copy_wide(const Chains &chains, const Destination &to) {
        const bool adds = args.store == SGB_STORE_ADD || !to.first_segment;
        if (!to.first_segment && elected())
            await_stores_written(); // segments land in order
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
#pragma unroll
            for (int column = 0; column < COLUMNS; column += Part::COLUMNS) {
                const Part piece{free_buffer()};
                put(piece, chains[slab], column);
                fence_for_tma();
                if (elected()) {
                    if (adds)
                        box(to, slab, column).add(piece.start);
                    else
                        box(to, slab, column).store(piece.start);
                }
            }
    }

    SGB_METHOD void copy_narrow(const Chains &chains, const Destination &to) {
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
#pragma unroll
            for (int column = 0; column < COLUMNS; column += NARROW_COLUMNS) {
                const uint32_t buffer = free_buffer();
                with_format<SGB_TYPE_16>(to.args.out.type, [&](auto format) {
                    put_narrow<format.value>(buffer, chains[slab] + column / 2);
                });
                fence_for_tma();
                if (elected())
                    box(to, slab, column).store(buffer);
            }
    }
};
