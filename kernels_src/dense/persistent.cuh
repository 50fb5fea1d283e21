// The body of every wgmma GEMM: a block that is persistent, in which one warp has TMA
// fill stages and SGB_WARPS_M / 4 warpgroups consume them. Operands count as 16-bit elements.
#pragma once

#include "arch/ring.cuh"
#include "arch/wgmma.cuh"
#include "dense/tma_epilogue.cuh"

constexpr int GROUPS = SGB_WARPS_M / 4, SIDES = SGB_PING_PONG ? 2 : 1, SHARERS = GROUPS / SIDES;
// Of 64 rows, for each warpgroup. The last may reach past the tile, and those rows are not stored.
constexpr int SLABS = ceil_div(SGB_TILE_M, 64 * SHARERS);
// Large tiles take registers from the producer, which must then be a whole warpgroup.
constexpr bool LENDS_REGISTERS = GROUPS > 1;
constexpr int THREADS = GROUPS * 128 + (LENDS_REGISTERS ? 128 : 32);

// One operand's part of a stage. K-major, it is atoms of 64 terms with a row for each of `extent`
// indices. MN-major, it is atoms of up to 64 indices with a row for each term.
template <int MAJOR, int EXTENT>
struct Operand {
    static constexpr int LAYOUT = MAJOR;
    static constexpr bool K_MAJOR = LAYOUT == SGB_K_MAJOR;
    static constexpr int WIDTH = K_MAJOR ? 64 : power_of_two_in(EXTENT, 64), ROW_BYTES = 2 * WIDTH;
    static constexpr int ATOMS = (K_MAJOR ? SGB_TILE_K : EXTENT) / WIDTH;
    int extent;

    SGB_METHOD int rows() const { return K_MAJOR ? extent : SGB_TILE_K; }
    SGB_METHOD uint32_t atom_bytes() const { return rows() * ROW_BYTES; }

    SGB_METHOD uint32_t offset(int index, int term) const {
        return K_MAJOR ? term / 64 * atom_bytes() + index * ROW_BYTES + term % 64 * 2
                       : index / WIDTH * atom_bytes() + term * ROW_BYTES;
    }

    SGB_METHOD uint64_t descriptor(uint32_t stage, int index) const {
        return matrix_descriptor<ROW_BYTES>(stage + offset(index, 0), K_MAJOR ? 16 : atom_bytes());
    }

    SGB_METHOD uint64_t moved(uint64_t descriptor, int index, int term) const {
        return moved_descriptor(descriptor, offset(index, term));
    }

    // TMA is slow to fill in what lies past an edge (H200, 130 rows in tiles of 128: half the
    // speed). So of a tile that has only `inside` indices, the rest is left as it is.
    SGB_METHOD uint32_t loaded_bytes(int inside) const {
        return K_MAJOR ? ATOMS * inside * ROW_BYTES : ceil_div(inside, WIDTH) * atom_bytes();
    }

    template <bool RAGGED = false>
    SGB_METHOD void load(const SgbOperandMaps &maps, int index, int term, int matrix, int inside, uint32_t to,
                         Barrier full, bool shared = false, bool streams = false) const {
        const bool at_edge = K_MAJOR && inside < EXTENT;
        const auto corner = box_at<RAGGED>(at_edge ? &maps.edge : &maps.tile, K_MAJOR ? term : index,
                                           K_MAJOR ? index : term, matrix);
        if (shared && !at_edge) {
            const int half = (int)(blockIdx.x % 2) * (rows() / 2); // of every atom's rows
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++)
                if (K_MAJOR || atom * WIDTH < inside)
                    corner.moved(atom * WIDTH, half)
                        .multicast(to + atom * atom_bytes() + half * ROW_BYTES, full, 0b11);
        } else if (streams) {
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++)
                if (K_MAJOR || atom * WIDTH < inside)
                    corner.moved(atom * WIDTH, 0).stream(to + atom * atom_bytes(), full);
        } else {
#pragma unroll
            for (int atom = 0; atom < ATOMS; atom++)
                if ((K_MAJOR ? 0 : atom * WIDTH) < inside)
                    corner.moved(atom * WIDTH, 0).load(to + atom * atom_bytes(), full);
        }
    }
};

// One segment of one tile. With no steps it only yields to the other side of the ping-pong.
struct Run {
    int row, column, term, steps;
    uint32_t matrix, batch;
    bool first_segment;
};

// What the producer and the consumers agree on: the layout of shared memory and the order of work.
struct Block {
    const SgbTmaGemmArgs &args;
    uint32_t base = shared_start();
    Ring<> ring{base, args.stages};

    SGB_METHOD explicit Block(const SgbTmaGemmArgs &arguments) : args(arguments) {}

    // Calls body(a, b) with the operands in this call's layouts, which are among SGB_LAYOUT_BITS.
    template <int LAYOUTS = SGB_NN, class Body>
    SGB_METHOD void with_operands(Body body) const {
        using A = Operand<LAYOUTS == SGB_TN ? SGB_MN_MAJOR : SGB_K_MAJOR, SGB_TILE_M>;
        using B = Operand<LAYOUTS == SGB_NT ? SGB_K_MAJOR : SGB_MN_MAJOR, SGB_TILE_N>;
        constexpr int FROM_HERE = SGB_LAYOUT_BITS >> LAYOUTS;
        if constexpr (FROM_HERE % 2 == 0)
            with_operands<LAYOUTS + 1>(body); // NOLINT(bugprone-branch-clone): one is a compile-time skip
        else if (FROM_HERE == 1 || args.layouts == LAYOUTS)
            body(A{a_rows()}, B{SGB_TILE_N});
        else if constexpr (FROM_HERE > 1)
            with_operands<LAYOUTS + 1>(body);
    }

    SGB_METHOD int a_rows() const { return SGB_TILE_M == 64 ? args.a_rows : SGB_TILE_M; }
    SGB_METHOD uint32_t a_bytes() const { return a_rows() * SGB_TILE_K * 2; }
    SGB_METHOD int paired() const { return args.paired; }
    SGB_METHOD int rank() const { return (int)blockIdx.x & paired(); }
    SGB_METHOD uint32_t stage_bytes() const { return a_bytes() + SGB_TILE_N * SGB_TILE_K * 2; }
    SGB_METHOD uint32_t start(int index) const {
        return base + SGB_TMA_BARRIER_BYTES + index * stage_bytes();
    }
    // wgmma always reads 64 rows. With fewer in a stage it reads on, at most into these buffers.
    SGB_METHOD uint32_t buffers(int warp) const {
        return start(args.stages) + warp * SGB_BUFFERS * SGB_TMA_PIECE_BYTES;
    }

    SGB_METHOD void release(int index, bool wanted) const {
        if (wanted && elected()) {
            ring.empty(index).arrive();
            if (paired())
                ring.empty(index).arrive_at(rank() ^ 1);
        }
    }

    // The producer calls it last: the other block may still arrive at this one's barriers.
    SGB_METHOD void outlive_pair() {
        if (paired())
            ring.drain();
    }

    SGB_METHOD Run run(uint32_t number, int segment) const {
        const SgbGemmArgs &gemm = args.gemm;
        const SgbUnit unit = sgb_locate(&gemm.order, number);
        const int row = (int)(unit.row << paired()) + rank();
        const int column = (int)unit.column;
        const int term = ((int)unit.split + segment) * (int)gemm.segment;
        const int steps = ceil_div(sgb_min((int)gemm.k - term, (int)gemm.segment), SGB_TILE_K);
        return {row * SGB_TILE_M, column * SGB_TILE_N, term,        number < gemm.order.units ? steps : 0,
                unit.matrix,      unit.batch,          segment == 0};
    }

    template <class Body>
    SGB_METHOD void for_each_run(Body body) const {
        const uint32_t stride = gridDim.x >> paired();
#pragma unroll 1
        for (uint32_t number = blockIdx.x >> paired(); number < args.gemm.order.units;
             number += SIDES * stride)
#pragma unroll 1
            for (int i = 0; i < args.gemm.sequence * SIDES; i++)
                body(run(number + i % SIDES * stride, i / SIDES), i % SIDES);
    }
};

// The whole warp runs these loops, so that they stay in uniform registers, and one lane issues copies.
struct Producer : Block {
    static constexpr int PIECE_COLUMNS = power_of_two_in(SGB_TILE_N, 32), ACROSS = SGB_TILE_N / PIECE_COLUMNS;
    static constexpr int OUTPUT_PIECES = SGB_TILE_M / 16 * ACROSS;
    using Block::Block;

    template <class A, class B>
    SGB_METHOD void load(const A &a, const B &b, const Run &run, int step, int rows, int columns) {
        const SgbGemmArgs &gemm = args.gemm;
        const int term = run.term + step * SGB_TILE_K;
        ring.await_empty();
        if (elected()) {
            ring.full().expect(a.loaded_bytes(rows) + b.loaded_bytes(columns));
            b.load(args.b_maps, run.column, term, gemm.b.batch ? (int)run.batch : 0, columns,
                   start(ring.stage) + a_bytes(), ring.full(), paired(), SGB_TILE_M == 64 && args.streams);
            a.load(args.a_maps, run.row, term, gemm.a.batch ? (int)run.batch : 0, rows, start(ring.stage),
                   ring.full());
        }
        ring.advance();
    }

    // Requests the next few pieces of an output that is about to be added to, so that they are in L2.
    SGB_METHOD void request_output(const Run &run, int &piece, int count) const {
#pragma unroll 1
        for (const int end = sgb_min(piece + count, OUTPUT_PIECES); piece < end; piece++)
            if (elected())
                Box<3>{&args.out_map, {run.column, run.row, (int)run.matrix}}
                    .moved(piece % ACROSS * PIECE_COLUMNS, piece / ACROSS * 16)
                    .request();
    }

    SGB_METHOD void work() {
        for_each_run([&](const Run &run, int) {
            const int window = sgb_min(args.output_steps, run.steps);
            const int each = window ? ceil_div(OUTPUT_PIECES, window) : 0;
            const int rows = sgb_max(0, sgb_min((int)args.gemm.epilogue.m - run.row, SGB_TILE_M));
            const int columns = sgb_min((int)args.gemm.epilogue.n - run.column, SGB_TILE_N);
            int piece = 0;
            pdl_wait(); // as late as can be: locating the first tile overlaps that kernel
            with_operands(
                [&](const auto &a, const auto &b) { // inside the loop, it would leave uniform registers
#pragma unroll 1
                    for (int step = 0; step < run.steps; step++) {
                        load(a, b, run, step, rows, columns);
                        if (step >= run.steps - window)
                            request_output(run, piece, each);
                    }
                });
        });
        outlive_pair();
    }
};

SGB_INLINE void request_maps(const SgbOperandMaps &maps, bool k_major, int64_t size, int extent) {
    if (!k_major || size >= extent)
        request_map(maps.tile);
    if (k_major && (int)size % extent)
        request_map(maps.edge);
}

template <class Request>
SGB_INLINE void set_up(const SgbTmaGemmArgs &args, Request request) {
    const Block block(args);
    if (threadIdx.x == GROUPS * 128)
        request();
    block.ring.init(1, SHARERS * 4 << block.paired());
    if (block.paired())
        sync_cluster();
    else
        __syncthreads();
}

// One thread calls request() for the maps, one warp produce(), and those that multiply consume(warp). Beside
// two warpgroups, the first keeps KEPT registers.
template <int KEPT, class Request, class Produce, class Consume>
SGB_INLINE void run_roles(const SgbTmaGemmArgs &args, Request request, Produce produce, Consume consume) {
    const int warp = warp_index();
    set_up(args, request);
    if (warp >= SGB_WARPS_M) {
        if constexpr (LENDS_REGISTERS)
            shrink_registers<GROUPS == 2 ? KEPT : 32>();
        if (warp == SGB_WARPS_M)
            produce();
    } else {
        if constexpr (LENDS_REGISTERS)
            grow_registers<GROUPS == 2 ? (504 - KEPT) / 2 : 160>();
        consume(warp);
    }
}

template <class Consume>
SGB_INLINE void run_block(const SgbTmaGemmArgs &args, Consume consume) {
    const auto request = [&] {
        request_maps(args.a_maps, args.layouts != SGB_TN, args.gemm.epilogue.m, SGB_TILE_M);
        request_maps(args.b_maps, args.layouts == SGB_NT, args.gemm.epilogue.n, SGB_TILE_N);
        if (args.store != SGB_STORE_GENERAL)
            request_map(args.out_map);
    };
    run_roles<24>(
        args, request, [&] { Producer(args).work(); }, consume);
}
