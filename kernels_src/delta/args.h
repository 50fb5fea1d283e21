// Where the delta op's chunks, states and intermediate results lie. The host and the device both compile this
// file.
#ifndef SGB_KERNELS_DELTA_ARGS_H
#define SGB_KERNELS_DELTA_ARGS_H

#include "arch/tensor_map.h"
#include "common/sequences.h"

// A chunk has SGB_SIDE rows. Keys are cut into atoms of as many columns, and values into slices.
enum { SGB_SIDE = 64, SGB_SQUARE = SGB_SIDE * SGB_SIDE, SGB_MOST_ATOMS = 4 };

// Of the general kernel.
enum {
    SGB_TEAM_THREADS = 256,
    SGB_PANEL_DEPTH = 32,
    SGB_TEAM_SHARED_BYTES = 2 * SGB_SIDE * (SGB_PANEL_DEPTH + 4) * 4
};

// Preparing leaves these for each chunk and head, and after them T and P.
typedef struct {
    float decays[SGB_SIDE]; // from the chunk's start
    float tails[SGB_SIDE];  // to its end, or 0 unless it is full
    float betas[SGB_SIDE];
    float logs[SGB_SIDE]; // G
} SgbFactors;

// The offsets in one head's state, which starts with S as f32 [value_dim][key_dim]. The rest is the open
// chunk.
typedef struct {
    int32_t rounded;     // a 16-bit S, as sgb_rounded_offset() lays it out
    int32_t k, r, u;     // [SGB_SIDE][key_dim or value_dim]. Mamba-2's r is its u.
    int32_t t;           // f32 [SGB_SIDE][SGB_SIDE], for the delta rule
    int32_t logs, betas; // f32 [SGB_SIDE]
    int32_t bytes;
} SgbStateLayout;

typedef enum { SGB_PREPARING, SGB_SCANNING, SGB_LEAVING, SGB_DIFFERENTIATING, SGB_SUMMING } SgbDeltaPhase;

typedef struct {
    SgbSequencesArgs sequences;
    SgbView q, k, v, g, beta; // a row is a token's, and a column a head's
    SgbView out, dout;        // `out` is dv in the backward pass, which has a `dout`
    uint64_t a_log, dt_bias, dq, dk, dg, dbeta, da_log;
    SgbStateLayout layout;
    int32_t heads, group, key_dim, value_dim, slices, type, parameter_type;
    int32_t is_delta, on_tensor_cores;
    float scale, least_dt, most_dt;

    // These come from the planner.
    uint64_t prepared; // [tiles][heads], of sgb_prepared_bytes()
    uint64_t saved;    // [tiles][heads][slices], of sgb_saved_bytes()
    uint64_t partials; // [2][tokens][heads][key_dim]: each head's dq and dk
    uint64_t rooms;    // of sgb_room_floats() for each block of the general kernel
    int32_t tiles;     // numbers that chunks have. Some may be unused.
    int32_t atoms, stages, heads_per_block, phase;
    int32_t has_steps; // another kernel takes the sequences of one token
} SgbDeltaArgs;

typedef struct {
    SgbDeltaArgs delta;
    SgbTensorMap k, q; // for wgmma, with boxes of one square
} SgbScanArgs;

typedef struct {
    uint64_t state;     // of its sequence, or 0
    int32_t token;      // of row 0
    int32_t first, end; // the rows of this call's tokens. Those before them are in the state.
    int32_t tile;
} SgbChunk;

// A sequence that goes on from a state may touch one more chunk.
SGB_INLINE int sgb_spare_tiles(const SgbDeltaArgs *args) {
    return args->sequences.states ? 2 : 1;
}

SGB_INLINE int sgb_first_tile(const SgbDeltaArgs *args, int sequence) {
    return sgb_first_piece(&args->sequences, sequence, SGB_SIDE, sgb_spare_tiles(args));
}

SGB_INLINE int sgb_count_chunks(const SgbDeltaArgs *args, SgbSpan span) {
    return span.length > args->has_steps ? (span.position % SGB_SIDE + span.length + SGB_SIDE - 1) / SGB_SIDE
                                         : 0;
}

SGB_INLINE int sgb_closes_a_chunk(SgbSpan span) {
    return span.position % SGB_SIDE + span.length >= SGB_SIDE;
}

// Its end must not come from a clamp, which the assembler would get wrong as common/eights.cuh tells.
SGB_INLINE SgbChunk sgb_chunk(SgbSpan span, int first_tile, int index) {
    const int open = span.position % SGB_SIDE, rows = open + span.length;
    const SgbChunk chunk = {span.state, span.start + index * SGB_SIDE - open, index ? 0 : open,
                            index < rows / SGB_SIDE ? SGB_SIDE : rows % SGB_SIDE, first_tile + index};
    return chunk;
}

// The chunk of a tile, or when leaving the chunk that a sequence leaves open. Its end is 0 if there is none.
SGB_INLINE SgbChunk sgb_find_chunk(const SgbDeltaArgs *args, int number) {
    const int leaves = args->phase == SGB_LEAVING;
    const int sequence =
        leaves ? number : sgb_owner_of_piece(&args->sequences, number, SGB_SIDE, sgb_spare_tiles(args));
    const SgbSpan span = sgb_span(&args->sequences, sequence);
    const int first = sgb_first_tile(args, sequence), count = sgb_count_chunks(args, span);
    const int index = leaves ? count - 1 : number - first;
    SgbChunk chunk = sgb_chunk(span, first, index);
    if (index < 0 || index >= count || (leaves && (chunk.end == SGB_SIDE || !span.state)))
        chunk.end = 0;
    return chunk;
}

SGB_INLINE uint64_t sgb_head_state(const SgbDeltaArgs *args, uint64_t state, int head) {
    return state + (uint64_t)head * (uint64_t)args->layout.bytes;
}

// One head's rows in a chunk.
typedef struct {
    uint64_t base, old; // row 0 in the tensor and in the state
    int64_t pitch;
    int32_t old_pitch, first, end;
} SgbChunkRows;

// Without an `old`, the rows before the first are absent.
SGB_INLINE SgbChunkRows sgb_chunk_rows(const SgbView *view, SgbChunk chunk, int head, uint64_t old) {
    const SgbChunkRows rows = {sgb_address(view, 0, chunk.token, head),
                               old,
                               view->row,
                               (int32_t)view->column,
                               chunk.first,
                               chunk.end};
    return rows;
}

SGB_INLINE SgbChunkRows sgb_key_rows(const SgbDeltaArgs *args, SgbChunk chunk, int head) {
    return sgb_chunk_rows(&args->k, chunk, head / args->group,
                          sgb_head_state(args, chunk.state, head) + (uint64_t)args->layout.k);
}

// The old ones are r, which their factors leave as it is.
SGB_INLINE SgbChunkRows sgb_value_rows(const SgbDeltaArgs *args, SgbChunk chunk, int head) {
    return sgb_chunk_rows(&args->v, chunk, head,
                          sgb_head_state(args, chunk.state, head) + (uint64_t)args->layout.r);
}

// 0 for an absent row, which counts as zeros.
SGB_INLINE uint64_t sgb_chunk_row(const SgbChunkRows *rows, int i) {
    return i >= rows->end     ? 0
           : i >= rows->first ? rows->base + (uint64_t)(i * rows->pitch)
           : rows->old        ? rows->old + (uint64_t)(i * rows->old_pitch)
                              : 0;
}

SGB_INLINE int sgb_atoms_in(int width) {
    return (width + SGB_SIDE - 1) / SGB_SIDE;
}

SGB_INLINE int sgb_square_bytes(const SgbDeltaArgs *args) {
    return SGB_SQUARE * sgb_type_size(args->type);
}

// The bytes before an element of the rounded state. Its squares are in the order in which a warpgroup's
// threads hold an operand of mma, so that a step loads them straight into registers.
SGB_INLINE int sgb_rounded_offset(int atoms, int value, int key) {
    const int square = value / SGB_SIDE * atoms + key / SGB_SIDE, row = value % SGB_SIDE,
              column = key % SGB_SIDE;
    const int thread = row / 16 * 32 + row % 8 * 4 + column % 8 / 2;
    return square * 2 * SGB_SQUARE + (column / 16 * 128 + thread) * 16 + column % 16 / 8 * 8 +
           row % 16 / 8 * 4 + column % 2 * 2;
}

SGB_INLINE int sgb_prepared_bytes(const SgbDeltaArgs *args) {
    return (int)sizeof(SgbFactors) + (1 + args->is_delta) * sgb_square_bytes(args);
}

// The factors are followed by P and then T.
SGB_INLINE uint64_t sgb_prepared_at(const SgbDeltaArgs *args, int tile, int head) {
    return args->prepared + (uint64_t)(((int64_t)tile * args->heads + head) * sgb_prepared_bytes(args));
}

// The backward pass's two scans each save a square of rows, u or dr, and then the atoms of S or of its
// gradient.
SGB_INLINE int sgb_saved_bytes(const SgbDeltaArgs *args) {
    return 2 * (1 + args->atoms) * sgb_square_bytes(args);
}

SGB_INLINE uint64_t sgb_saved_at(const SgbDeltaArgs *args, int tile, int head, int slice, int reverse) {
    const int64_t index = ((int64_t)tile * args->heads + head) * args->slices + slice;
    return args->saved + (uint64_t)((2 * index + reverse) * (sgb_saved_bytes(args) / 2));
}

SGB_INLINE SgbView sgb_partials(const SgbDeltaArgs *args, int of_k) {
    const int64_t head = (int64_t)args->key_dim * sgb_type_size(args->type), row = head * args->heads;
    const SgbView view = {args->partials + (uint64_t)(of_k * row * args->sequences.tokens), row, head, 0,
                          args->type};
    return view;
}

SGB_INLINE int64_t sgb_room_floats(const SgbDeltaArgs *args) {
    return 7 * SGB_SIDE * args->key_dim + 8 * SGB_SQUARE;
}

#endif
