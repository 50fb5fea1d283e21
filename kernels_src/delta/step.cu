// One token of a sequence, as one row of its open chunk. A block has a head, and up to two slices of its
// values.
//
// As in the scan, a value is a row of each product. The token is a column, which all eight columns of mma
// repeat.
#include "delta/squares.cuh"

constexpr int ATOMS = SGB_ATOMS, SLICES = 2;
constexpr int EARLY_BLOCKS = 384; // about as many as can start before the last kernel has ended

struct Shared {
    float a[SGB_SIDE], decays[SGB_SIDE]; // the token's rows of A and D
    uint16_t p[SGB_SIDE], t[SGB_SIDE];
    float unused[SGB_SIDE];
};
static_assert(sizeof(Shared) == FACTOR_BYTES);

SGB_INLINE uint16_t narrowed(float value) {
    return (uint16_t)rounded(value, 0.0F);
}

// Continues the chains of a slice with its rows in the chunk, times the token's weights.
SGB_INLINE void weigh(float (&sums)[4], uint32_t square, const uint16_t *weights) {
    Pairs rows;
    read<FLIPPED>(rows, square);
#pragma unroll
    for (int step = 0; step < 4; step++) {
        const uint32_t *pairs = reinterpret_cast<const uint32_t *>(weights) + 8 * step + member() % 4;
        const uint32_t column[] = {pairs[0], pairs[4]};
        mma_16x8x16<FORMAT>(sums, rows + 4 * step, column);
    }
}

struct Step {
    const SgbDeltaArgs &args;
    SgbSpan span;
    int head, first_slice;
    uint64_t state = span.state ? sgb_head_state(&args, span.state, head) : 0;
    int i = span.position % SGB_SIDE;
    bool leaves_row = state && i < SGB_SIDE - 1;
    // Mamba-2 has no r and no T, and is launched without room for them.
    Shared &s = shared_at<Shared>(shared_start());
    uint32_t k = shared_start() + sizeof(Shared), u = k + ATOMS * SQUARE, r = u + SLICES * SQUARE,
             t = r + SLICES * SQUARE;

    SGB_METHOD void fetch_open_chunk() const {
        const SgbChunk chunk = {span.state, span.start - i, i, i + 1, 0};
        const auto old = [&](int offset) {
            return SgbChunkRows{0, state + offset, 0, 2 * args.value_dim, i, i};
        };
        fetch<ATOMS>(k, sgb_key_rows(&args, chunk, head), 0, args.key_dim, args.k.base);
        fetch<SLICES>(u, old(args.layout.u), first_slice * SGB_SIDE, args.value_dim, args.v.base);
        if (args.is_delta) {
            fetch<SLICES>(r, old(args.layout.r), first_slice * SGB_SIDE, args.value_dim, args.v.base);
#pragma unroll 1
            for (int at = member(); at < 16 * i; at += 128)
                copy_chunk_or_zeros(t + 16 * at, state + args.layout.t + 16 * at, at % 16 * 4 <= at / 16);
        }
        commit_copies();
    }

    // The token's key is in the even columns and its query in the odd ones.
    SGB_METHOD void load_token(uint32_t (&columns)[ATOMS][8]) const {
        const uint64_t row =
            sgb_address(member() / 4 % 2 ? &args.q : &args.k, 0, span.start, head / args.group);
#pragma unroll
        for (int n = 0; n < 8 * ATOMS; n++)
            columns[n / 8][n % 8] =
                8 * n < args.key_dim ? global_at<uint32_t>(row + 16 * n + 4 * (member() % 4)) : 0;
    }

    SGB_METHOD void load_rounded(Chunk (&pairs)[SLICES][ATOMS][4]) const {
#pragma unroll
        for (int n = 0; n < SLICES * ATOMS * 4; n++) {
            const int slice = first_slice + n / 4 / ATOMS, atom = n / 4 % ATOMS;
            Chunk &each = pairs[n / 4 / ATOMS][atom][n % 4] = {};
            load_if(span.position >= SGB_SIDE && slice < args.slices && atom * SGB_SIDE < args.key_dim, each,
                    rounded_at(args, state, slice, atom, n % 4));
        }
    }

    // A row's four lanes take its two rows in the two slices.
    SGB_METHOD int own_slice() const {
        return member() % 4 / 2;
    }
    SGB_METHOD int own_value() const {
        return (first_slice + own_slice()) * SGB_SIDE + row_of(member());
    }
    SGB_METHOD float own(const float (&sums)[SLICES][4], int column) const {
        const float upper = own_slice() ? sums[1][column] : sums[0][column];
        const float lower = own_slice() ? sums[1][2 + column] : sums[0][2 + column];
        return member() % 2 ? lower : upper;
    }

    // Puts this lane's element of r or u in the chunk.
    SGB_METHOD void append(uint32_t squares, int offset, float value) const {
        const uint16_t bits =
            shared_at<uint16_t>(squares + own_slice() * SQUARE + place(i, row_of(member()))) =
                narrowed(value);
        if (leaves_row && own_value() < args.value_dim)
            global_at<uint16_t>(state + offset + 2 * (i * args.value_dim + own_value())) = bits;
    }

    SGB_METHOD void invert() const {
        const int c = member();
        float sum = c == i ? 1.0F : 0.0F;
#pragma unroll 8
        for (int j = sgb_first_term(c); j < i; j++)
            sum = fmaf(-s.a[j], shared_at<float>(t + 4 * (SGB_SIDE * j + c)), sum);
        sum = c <= i ? sum : 0.0F;
        s.t[c] = narrowed(sum);
        if (leaves_row && !first_slice)
            global_at<float>(state + args.layout.t + 4 * (SGB_SIDE * i + c)) = sum;
    }

    SGB_METHOD void leave_key(float log, float beta) const {
        if (const int column = 8 * member(); column < args.key_dim)
            global_at<Chunk>(state + args.layout.k + 2 * (i * args.key_dim + column)) =
                shared_at<Chunk>(k + column / SGB_SIDE * SQUARE + place(i, column % SGB_SIDE));
        if (member() == 127) {
            global_at<float>(state + args.layout.logs + 4 * i) = log;
            global_at<float>(state + args.layout.betas + 4 * i) = beta;
        }
    }

    // Takes the full chunk into the state.
    SGB_METHOD void close(float decay) const {
#pragma unroll 1
        for (int slice = first_slice; slice < sgb_min(first_slice + SLICES, args.slices); slice++) {
            Pairs w;
            read<FLIPPED>(w, u + (slice - first_slice) * SQUARE);
            scale_columns(w, w, s.decays);
#pragma unroll 1
            for (int atom = 0; atom < sgb_atoms_in(args.key_dim); atom++) {
                Sums sums = {};
                if (span.position >= SGB_SIDE)
                    load_state(sums, args, state, slice, atom);
                scale_all(sums, decay);
                multiply<AS_IT_LIES>(sums, w, k + atom * SQUARE, true);
                store_state(sums, args, state, slice, atom);
            }
        }
    }

    SGB_METHOD void run() const {
        uint32_t token[ATOMS][8];
        Chunk old_state[SLICES][ATOMS][4];
        const auto old_log = [&](int j) {
            return j >= 0 && j < i ? global_at<float>(state + args.layout.logs + 4 * j) : 0.0F;
        };
        const int j = row_of(member());
        const float last_log = old_log(i - 1), earlier_log = old_log(j);
        const float value =
            own_value() < args.value_dim
                ? sgb_load(FORMAT, sgb_address(&args.v, 0, span.start, head) + 2 * own_value())
                : 0.0F;
        load_token(token);
        load_rounded(old_state);
        fetch_open_chunk();
#pragma unroll 1
        for (int byte = 128 * member(); i == SGB_SIDE - 1 && byte < args.layout.rounded; byte += 128 * 128)
            request_line(state + byte);
        const SgbGates gates = sgb_gates(&args, span.start, head);
        const float log = last_log + gates.step, decay = sgb_exp2(log),
                    apart = sgb_exp2(log - (j < i ? earlier_log : log));

        float recalled[SLICES][4] = {}, sums[SLICES][4] = {}, products[4] = {};
#pragma unroll
        for (int n = 0; n < 4 * ATOMS; n++)
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++)
                mma_16x8x16<FORMAT>(recalled[slice], old_state[slice][n / 4][n % 4].at,
                                    token[n / 4] + n % 4 * 2);
        await_copies<0>();
        __syncthreads();
#pragma unroll
        for (int atom = 0; atom < ATOMS; atom++) {
            Pairs keys;
            read<AS_IT_LIES>(keys, k + atom * SQUARE);
#pragma unroll
            for (int step = 0; step < 4; step++)
                mma_16x8x16<FORMAT>(products, keys + 4 * step, token[atom] + 2 * step);
        }
        if (!own_slice()) {
            s.a[j] = (member() % 2 ? products[2] : products[0]) * apart * gates.beta;
            s.p[j] = narrowed(j <= i ? (member() % 2 ? products[3] : products[1]) * apart : 0.0F);
            s.decays[j] = apart;
        }
        if (args.is_delta) {
            append(r, args.layout.r, sgb_residual(gates.beta, value, decay, own(recalled, 0)));
            __syncthreads();
            if (member() < SGB_SIDE)
                invert();
            __syncthreads();
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++)
                weigh(sums[slice], r + slice * SQUARE, s.t);
        }
        append(u, args.layout.u, args.is_delta ? own(sums, 0) : gates.beta * value);
        __syncthreads();
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
#pragma unroll
            for (int e = 0; e < 4; e++)
                sums[slice][e] = recalled[slice][e | 1] * decay;
            weigh(sums[slice], u + slice * SQUARE, s.p);
        }
        if (own_value() < args.value_dim)
            sgb_store(FORMAT, sgb_address(&args.out, 0, span.start, head) + 2 * own_value(),
                      sgb_scaled_result(own(sums, 0), args.scale));
        if (leaves_row && !first_slice)
            leave_key(log, gates.beta);
        if (i == SGB_SIDE - 1)
            close(decay);
    }
};

// Asks for what the step will probably read, while the kernel before it still runs. What that writes to the
// slots or the positions meanwhile can only spoil the hint.
SGB_INLINE void request_state(const SgbDeltaArgs &args, int sequence, int head) {
    const SgbSequencesArgs &s = args.sequences;
    const int slot = s.slots ? (int)global_at<volatile int32_t>(s.slots + 4 * sequence) : sequence;
    const int rows = global_at<volatile int32_t>(s.positions + 4 * sequence) & (SGB_SIDE - 1);
    if (slot < 0 || slot >= s.slot_count)
        return;
    const uint64_t state = sgb_head_state(&args, s.states + slot * s.slot_stride, head);
    const auto request = [&](int offset, int bytes) {
#pragma unroll 1
        for (int byte = 128 * member(); byte < bytes; byte += 128 * 128)
            request_line(state + offset + byte);
    };
    request(args.layout.rounded, args.layout.k - args.layout.rounded + 2 * rows * args.key_dim);
    request(args.layout.u, 2 * rows * args.value_dim);
    request(args.layout.r, 2 * rows * args.value_dim);
    request(args.layout.t, args.is_delta * 4 * rows * SGB_SIDE);
    request(args.layout.logs, 4 * rows);
}

extern "C" __global__ void __launch_bounds__(128, ATOMS == 2 ? 3 : 1)
    SGB_KERNEL(const __grid_constant__ SgbDeltaArgs args) {
    const int sequence = (int)(blockIdx.x / args.heads), head = (int)(blockIdx.x % args.heads);
    if (blockIdx.x < EARLY_BLOCKS)
        request_state(args, sequence, head);
    pdl_wait();
    const SgbSpan span = sgb_span(&args.sequences, sequence);
    if (span.length == 1)
        Step{args, span, head, SLICES * (int)blockIdx.y}.run();
    if (head == 0 && member() == 0)
        sgb_assert_spans(&args.sequences, sequence, args.sequences.count, "delta");
}
