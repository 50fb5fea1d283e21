// The grouped GEMM on Hopper, in the persistent blocks of dense/gemm_wgmma.cu, with one segment.
//
// Where groups share out rows, a tile reads on into the next group, and a ragged map cuts its results short.
// Where they share out terms, ragged maps give zeros after a group's last. An empty reduction is one stage of
// zeros.
#include "dense/wgmma_tile.cuh"
#include "grouped/bands.cuh"

constexpr bool BY_ROWS = SGB_LAYOUT_A == SGB_K_MAJOR;

using A = Operand<SGB_LAYOUT_A, SGB_TILE_M>;
using B = Operand<SGB_LAYOUT_B, SGB_TILE_N>;

struct Tile {
    int row, column, term, steps; // there are no steps after the last tile
    int group, end;               // of its rows or terms
};

// Each warp walks the offsets for itself.
struct Schedule {
    const SgbTmaGroupedArgs &args;
    Bands<SGB_TILE_M> at;

    SGB_METHOD int paired() const { return args.tma.paired; }
    SGB_METHOD int rank() const { return (int)blockIdx.x & paired(); }

    SGB_METHOD Tile find_rows(uint32_t number) {
        const SgbGemmArgs &gemm = args.tma.gemm;
        if (!at.reach(number, args.groups, (int)gemm.epilogue.m, ceil_div((int)gemm.epilogue.n, SGB_TILE_N),
                      paired()))
            return {};
        const Place place = at.place(number, paired());
        const bool left_over = at.group == args.groups.count;
        return {place.row,
                place.column * SGB_TILE_N,
                left_over ? ceil_div((int)gemm.k, 64) * 64 : 0,
                left_over ? 1 : ceil_div((int)gemm.k, SGB_TILE_K),
                left_over ? 0 : at.group,
                at.end};
    }

    SGB_METHOD Tile find_terms(uint32_t number) {
        const SgbGemmArgs &gemm = args.tma.gemm;
        if (number >= gemm.order.units)
            return {};
        const SgbUnit unit = sgb_locate(&gemm.order, number);
#pragma unroll 1
        while (at.group < (int)unit.matrix) {
            at.start = at.group_end;
            at.next_group(args.groups, (int)gemm.k);
        }
        return {((int)(unit.row << paired()) + rank()) * SGB_TILE_M,
                (int)unit.column * SGB_TILE_N,
                at.start,
                sgb_max(ceil_div(at.group_end - at.start, SGB_TILE_K), 1),
                at.group,
                at.group_end};
    }

    template <class Body>
    SGB_METHOD void for_each_tile(Body body) {
        uint32_t number = blockIdx.x >> paired();
        pdl_wait();
#pragma unroll 1
        for (int side = 0;; side = (side + 1) % SIDES, number += gridDim.x >> paired()) {
            const Tile tile = BY_ROWS ? find_rows(number) : find_terms(number);
            if (tile.steps == 0)
                return;
            body(tile, side);
        }
    }
};

struct GroupProducer : Block {
    using Block::Block;

    SGB_METHOD void load(const Tile &tile) {
        const A a{SGB_TILE_M};
        const B b{SGB_TILE_N};
        // A K-major operand has no map for its edge.
        const int rows = BY_ROWS ? SGB_TILE_M : clamped(args.gemm.epilogue.m - tile.row, SGB_TILE_M);
        const int columns = B::K_MAJOR ? SGB_TILE_N : clamped(args.gemm.epilogue.n - tile.column, SGB_TILE_N);
#pragma unroll 1
        for (int step = 0; step < tile.steps; step++) {
            const int first = tile.term + step * SGB_TILE_K;
            const Ragged terms = ragged<SGB_TILE_K>(first, tile.end);
            const int term = BY_ROWS ? first : terms.skipped;
            ring.await_empty();
            if (elected()) {
                ring.full().expect(a.loaded_bytes(rows) + b.loaded_bytes(columns));
                b.load<!BY_ROWS>(args.b_maps, tile.column, term, BY_ROWS ? tile.group : terms.end, columns,
                                 start(ring.stage) + a_bytes(), ring.full(), paired());
                a.load<!BY_ROWS>(args.a_maps, tile.row, term, BY_ROWS ? 0 : terms.end, rows,
                                 start(ring.stage), ring.full());
            }
            ring.advance();
        }
    }

    SGB_METHOD void work(Schedule schedule) {
        schedule.for_each_tile([&](const Tile &tile, int) { load(tile); });
        outlive_pair();
    }
};

struct Consumer : Multiplier {
    using Multiplier::Multiplier;

    SGB_METHOD void work(Schedule schedule, int warp) {
        const int my_side = warp / 4 / SHARERS, first_row = warp / 4 % SHARERS * SLABS * 64;
        TmaEpilogue<SLABS, SGB_TILE_N, SGB_BUFFERS, false, BY_ROWS> epilogue{args, buffers(warp)};
        schedule.for_each_tile([&](const Tile &tile, int side) {
            if (SIDES > 1 && side != my_side) {
                ring.skip(tile.steps);
                NamedBarrier<256>{1 + side}.sync();
                return;
            }
            with_format<SGB_TYPE>(args.gemm.type, [&](auto format) {
                multiply<format.value>(A{SGB_TILE_M}, B{SGB_TILE_N}, tile.steps, first_row, side);
            });
            const Destination to{args.gemm.epilogue, (uint32_t)tile.group,
                                 tile.row + first_row + warp % 4 * 16, tile.column, true};
            epilogue.end = tile.end;
            if (to.row < (BY_ROWS ? tile.end : to.args.m))
                epilogue.copy(chains, to);
        });
        epilogue.finish();
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, SGB_BLOCKS)
    SGB_KERNEL(const __grid_constant__ SgbTmaGroupedArgs args) {
    const auto request = [&] {
        request_map(args.tma.a_maps.tile);
        request_map(args.tma.b_maps.tile);
        request_map(args.tma.out_map);
    };
    run_roles<40>(
        args.tma, request, [&] { GroupProducer(args.tma).work({args}); },
        [&](int warp) { Consumer(args.tma).work({args}, warp); });
}
