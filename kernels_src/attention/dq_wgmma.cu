// dq on Hopper, from the ds that backward_wgmma.cu has stored. It is bound by reading those. Blocks are
// persistent, and their two warpgroups take a tile of queries each, which halves the keys that are read.
#include "attention/hopper.cuh"

constexpr int KEYS = 64, GAP = KEYS * 128, KEYS_AT = 2 * STORED_HALF, STAGE_BYTES = KEYS_AT + ATOMS * GAP;
constexpr int STAGES = 4, BARRIERS_AT = STAGES * STAGE_BYTES;
static_assert(BARRIERS_AT + 256 == SGB_SHARED_BYTES && WARPGROUPS == 2,
              "the planner must reserve the stages");

// Two tiles of one head's queries. The longest come first.
struct Pair {
    SgbSequence s;
    int number, head, top; // the first counts heads from the launch's first
    int first[2], end[2];  // of each tile's keys

    SGB_METHOD Pair(const SgbTmaAttentionArgs &all, int index) {
        const SgbAttentionArgs &args = all.args;
        const int group = (int)args.group.value, heads = all.units * group;
        number = index % heads;
        head = (all.first_unit * group + number) % args.heads;
        top = 256 * (ceil_div(args.queries, 256) - 1 - index / heads);
        s = sgb_sequence(&args, (all.first_unit * group + number) / args.heads);
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const int query = top + 128 * side, last = sgb_min(query + 128, s.queries) - 1;
            first[side] = sgb_max(query + s.diagonal - args.window + 1, 0) & -KEYS;
            end[side] = query < s.queries ? sgb_min(last + s.diagonal + args.lookahead + 1, s.keys) : 0;
        }
    }

    SGB_METHOD bool sees(int side, int key) const {
        return side ? key >= first[1] && key < end[1] : key < end[0];
    }
    SGB_METHOD int last_end() const {
        return sgb_max(end[0], end[1]);
    }
};

template <class Body>
SGB_INLINE void for_each_pair(const SgbTmaAttentionArgs &all, Body body) {
    const int pairs = all.units * (int)all.args.group.value * ceil_div(all.args.queries, 256);
#pragma unroll 1
    for (int round = 0; dealt_tile(round) < pairs; round++)
        body(Pair(all, dealt_tile(round)));
}

SGB_INLINE void produce(const SgbTmaAttentionArgs &all, Ring<STAGES> ring) {
    Feeder feeder({shared_start() + BARRIERS_AT}, all.args);
    for_each_pair(all, [&](const Pair &pair) {
        const int kv_head = (int)sgb_divide(pair.head, &all.args.group);
#pragma unroll 1
        for (int key = pair.first[0]; key < pair.last_end(); key += KEYS, ring.advance()) {
            const uint32_t stage = shared_start() + ring.stage * STAGE_BYTES;
            ring.await_empty();
            if (elected()) {
                ring.full().expect((pair.sees(0, key) + pair.sees(1, key)) * STORED_HALF);
#pragma unroll
                for (int side = 0; side < 2; side++)
                    if (pair.sees(side, key))
                        load_bytes(stage + side * STORED_HALF,
                                   stored_tile(all, pair.number, pair.top + 128 * side, key) +
                                       key / KEYS % 2 * STORED_HALF,
                                   STORED_HALF, ring.full());
            }
            feeder.feed<KEYS>(ring.full(), stage + KEYS_AT, GAP,
                              key_source(all.k, all.args, pair.s, kv_head, key), pair.s.keys - key);
        }
    });
}

SGB_INLINE void consume(const SgbTmaAttentionArgs &all, Ring<STAGES> ring, int side) {
    const SgbAttentionArgs &args = all.args;
    for_each_pair(all, [&](const Pair &pair) {
        float chains[2][SGB_HEAD_DIM / 2] = {};
#pragma unroll 1
        for (int key = pair.first[0]; key < pair.last_end(); key += KEYS, ring.advance()) {
            const uint32_t stage = shared_start() + ring.stage * STAGE_BYTES;
            const uint64_t a = matrix_descriptor<64>(stage + side * STORED_HALF, STORED_ATOM),
                           b = matrix_descriptor<128>(stage + KEYS_AT, GAP);
            ring.await_full();
            if (pair.sees(side, key)) {
                settle(chains[0]);
                settle(chains[1]);
                begin_wgmma();
#pragma unroll
                for (int i = 0; i < KEYS / 8; i++)
                    wgmma<FORMAT, SGB_MN_MAJOR, SGB_MN_MAJOR>(
                        chains[i % 2], moved_descriptor(a, i % 2 * 2 * STORED_ATOM + i / 2 * 16 * 64),
                        moved_descriptor(b, i / 2 * 16 * 128), 1);
                commit_wgmma();
                await_wgmma<0>();
                settle(chains[0]);
                settle(chains[1]);
            }
            if (elected())
                ring.empty().arrive();
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int place = i / 2 * 64 + lane_row() % 64 + i % 2 * 8;
            const int query =
                pair.top + 128 * side + place / 32 * 32 + place % 8 / 2 * 8 + place / 8 % 4 * 2 + place % 2;
            store_row(sgb_row_address(&args.dq, &pair.s, {pair.head, query}),
                      query < pair.s.queries ? args.head_dim : 0, chains[i / 2], i % 2, args.scale);
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS + 128, 1)
    SGB_KERNEL(const __grid_constant__ SgbTmaAttentionArgs all) {
    const int warp = warp_index();
    const Ring<STAGES> ring{shared_start() + BARRIERS_AT + 16};
    if (threadIdx.x == 0)
        Barrier{shared_start() + BARRIERS_AT}.init(1);
    ring.init(2, SGB_WARPS);
    __syncthreads();
    pdl_wait();
    if (warp >= SGB_WARPS) {
        shrink_registers<56>();
        if (warp == SGB_WARPS)
            produce(all, ring);
    } else {
        grow_registers<224>();
        consume(all, ring, warp / 4);
    }
}
