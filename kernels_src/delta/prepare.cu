// A chunk's factors, P and T, for up to two heads that share their keys. T is saved as its transpose.
#include "delta/squares.cuh"

constexpr int PITCH = SGB_SIDE + 8;

struct Shared {
    float steps[2][SGB_SIDE], logs[2][SGB_SIDE], betas[2][SGB_SIDE];
    alignas(1024) float a[2][SGB_SIDE][PITCH]; // once the keys and queries that lie here have been multiplied
};
static_assert(sizeof(Shared) == SGB_SHARED_BYTES);

constexpr int HALF = SGB_SIDE / 2;
using Half = float[HALF];

// A thread has column c of one head's T, and takes it half by half, so that the code stays short.
struct Solver {
    const SgbDeltaArgs &args;
    SgbChunk chunk;
    int head, c;
    float (&a)[SGB_SIDE][PITCH];

    // A's upper right quarter is free, and holds T's upper left one.
    SGB_METHOD float &kept(int row) const { return a[row][HALF + c]; }

    SGB_METHOD void subtract_upper_half(Half &sums) const {
#pragma unroll 1
        for (int j = 0; j < HALF; j += 4) {
            const float column[] = {kept(j), kept(j + 1), kept(j + 2), kept(j + 3)};
#pragma unroll
            for (int i = 0; i < HALF; i++) {
                const Four terms = reinterpret_cast<const Four &>(a[HALF + i][j]);
#pragma unroll
                for (int n = 0; n < 4; n++)
                    sums[i] = fmaf(-terms.at[n], column[n], sums[i]);
            }
        }
    }

    SGB_METHOD void substitute(Half &sums, int top) const {
#pragma unroll
        for (int i = 0; i < HALF; i++) {
#pragma unroll
            for (int j = 0; j < i; j += 4) {
                const Four terms = reinterpret_cast<const Four &>(a[top + i][top + j]);
#pragma unroll
                for (int n = 0; n < 4; n++)
                    if (j + n < i)
                        sums[i] = fmaf(-terms.at[n], sums[j + n], sums[i]);
            }
            sums[i] = c <= top + i ? sums[i] : 0.0F;
        }
    }

    SGB_METHOD void store(const Half &t, int top) const {
        if (args.phase == SGB_LEAVING) {
            const uint64_t to =
                sgb_head_state(&args, chunk.state, head) + args.layout.t + 4 * (SGB_SIDE * top + c);
#pragma unroll
            for (int i = 0; i < HALF; i++)
                if (top + i >= chunk.first && top + i < chunk.end)
                    global_at<float>(to + 4 * SGB_SIDE * i) = t[i];
            return;
        }
        const uint64_t to =
            sgb_prepared_at(&args, chunk.tile, head) + FACTOR_BYTES + SQUARE + saved_place(c, top);
#pragma unroll
        for (int i = 0; i < HALF; i += 8)
            global_at<Chunk>(to + saved_place(0, i)) = {rounded(t[i], t[i + 1]), rounded(t[i + 2], t[i + 3]),
                                                        rounded(t[i + 4], t[i + 5]),
                                                        rounded(t[i + 6], t[i + 7])};
    }

    SGB_METHOD void run() const {
#pragma unroll 1
        for (int top = 0; top < SGB_SIDE; top += HALF) {
            Half sums;
#pragma unroll
            for (int i = 0; i < HALF; i++)
                sums[i] = top + i == c ? 1.0F : 0.0F;
            if (top > sgb_first_term(c))
                subtract_upper_half(sums);
            if (top >= sgb_first_term(c))
                substitute(sums, top);
#pragma unroll
            for (int i = 0; i < HALF; i++)
                if (top == 0 && c < HALF)
                    kept(i) = sums[i];
            store(sums, top);
        }
    }
};

SGB_INLINE void multiply_by_keys(Sums &sums, uint32_t rows, uint32_t keys, int atoms) {
#pragma unroll 1
    for (int atom = 0; atom < atoms; atom++) {
        Pairs operand;
        read<AS_IT_LIES>(operand, rows + atom * SQUARE);
        multiply<FLIPPED>(sums, operand, keys + atom * SQUARE, true);
    }
}

// Weighs the products by their decays. A warp's columns past its last row are zeros.
SGB_INLINE void weigh(const SgbDeltaArgs &args, SgbChunk chunk, int head, int own, Shared &s, const Sums &kk,
                      const Sums &qk) {
    const float logs[] = {s.logs[own][row_of(0)], s.logs[own][row_of(1)]};
    const float betas[] = {s.betas[own][row_of(0)], s.betas[own][row_of(1)]};
    Pairs p = {};
#pragma unroll
    for (int part = 0; part < 4; part++) {
        if (part > warp_index())
            break;
#pragma unroll
        for (int m = 4 * part; m < 4 * part + 4; m++) {
            const int i = row_of(m), j = column_of(m);
            const Two earlier = across(s.logs[own], m);
            const float low = sgb_exp2(logs[m % 2] - earlier.low),
                        high = sgb_exp2(logs[m % 2] - earlier.high);
            reinterpret_cast<Vector<float, 2> &>(s.a[own][i][j]) = {kk[2 * m] * low * betas[m % 2],
                                                                    kk[2 * m + 1] * high * betas[m % 2]};
            p[m] = rounded(j <= i ? qk[2 * m] * low : 0.0F, j < i ? qk[2 * m + 1] * high : 0.0F);
        }
    }
    if (args.phase != SGB_LEAVING)
        save(sgb_prepared_at(&args, chunk.tile, head) + FACTOR_BYTES, p);
}

// The block's gates: thread i of a head has row i.
SGB_INLINE void keep_gates(const SgbDeltaArgs &args, SgbChunk chunk, int head, int i, const float *logs,
                           float beta) {
    const uint64_t own = sgb_head_state(&args, chunk.state, head) + 4 * i;
    if (args.phase != SGB_LEAVING) {
        sgb_set_factors(&global_at<SgbFactors>(sgb_prepared_at(&args, chunk.tile, head)), chunk, i, logs,
                        beta);
    } else if (i >= chunk.first && i < chunk.end) {
        global_at<float>(own + args.layout.logs) = logs[i];
        global_at<float>(own + args.layout.betas) = beta;
    }
}

extern "C" __global__ void __launch_bounds__(128) SGB_KERNEL(const __grid_constant__ SgbDeltaArgs args) {
    Shared &s = shared_at<Shared>(shared_start());
    const int blocks = ceil_div(args.group, 2), per_tile = args.heads / args.group * blocks,
              block = (int)(blockIdx.x % per_tile);
    const int first_head = block / blocks * args.group + block % blocks * 2,
              heads = sgb_min(2, args.group - block % blocks * 2);
    const int own = member() / SGB_SIDE, i = member() % SGB_SIDE, atoms = sgb_atoms_in(args.key_dim);
    const uint32_t k = shared_start() + 8 * sizeof s.logs[0], q = k + atoms * SQUARE;
    pdl_wait();
    if (blockIdx.x == 0)
        sgb_assert_spans(&args.sequences, member(), 128, "delta");
    const SgbChunk chunk = sgb_find_chunk(&args, (int)(blockIdx.x / per_tile));
    if (!chunk.end)
        return;
#pragma unroll 1
    for (int atom = 0; atom < atoms; atom++) {
        fetch<1>(k + atom * SQUARE, sgb_key_rows(&args, chunk, first_head), atom * SGB_SIDE, args.key_dim,
                 args.k.base);
        fetch<1>(q + atom * SQUARE, sgb_chunk_rows(&args.q, chunk, first_head / args.group, 0),
                 atom * SGB_SIDE, args.key_dim, args.k.base);
    }
    commit_copies();
    const SgbGates gates = sgb_row_gates(&args, chunk, first_head + sgb_min(own, heads - 1), i);
    s.steps[own][i] = gates.step, s.betas[own][i] = gates.beta;
    __syncthreads();
    s.logs[own][i] = sgb_running_log(s.steps[own], chunk.first, i);
    await_copies<0>();
    __syncthreads();
    if (own < heads)
        keep_gates(args, chunk, first_head + own, i, s.logs[own], gates.beta);

#pragma unroll 1
    for (int n = 0; args.phase == SGB_LEAVING && n < heads * atoms; n++) {
        SgbChunkRows open = sgb_key_rows(&args, chunk, first_head + n % heads);
        open.base = open.old, open.pitch = open.old_pitch;
        deliver(k + n / heads * SQUARE, open, n / heads * SGB_SIDE, args.key_dim);
    }

    Sums kk = {}, qk = {};
    multiply_by_keys(kk, k, k, args.is_delta ? atoms : 0);
    multiply_by_keys(qk, q, k, atoms);
    __syncthreads();
#pragma unroll 1
    for (int each = 0; each < heads; each++)
        weigh(args, chunk, first_head + each, each, s, kk, qk);
    __syncthreads();
    // The first warps have had the least to weigh, so they take the longer columns.
    if (const int solved = warp_index() % 2; args.is_delta && solved < heads)
        Solver{args, chunk, first_head + solved, warp_index() / 2 * HALF + (int)lane_index(), s.a[solved]}
            .run();
}
