// A team works through one task of the delta op in a room of f32 matrices. It is a CPU's thread, or a block
// of the general kernel. The file that includes this one defines sgb_multiply().
#ifndef SGB_KERNELS_DELTA_TEAM_H
#define SGB_KERNELS_DELTA_TEAM_H

#include "delta/formulas.h"

// NOLINTBEGIN(bugprone-macro-parentheses): they declare their first arguments
#ifdef __CUDACC_RTC__
#define SGB_EACH(i, count)                                                                                   \
    _Pragma("unroll 1") for (int i = (int)threadIdx.x; i < (count); i += SGB_TEAM_THREADS)
#define SGB_EACH_ROW(i, rows)                                                                                \
    _Pragma("unroll 1") for (int i = (int)threadIdx.x / 32; i < (rows); i += SGB_TEAM_THREADS / 32)
#define SGB_EACH_COLUMN(j, columns)                                                                          \
    _Pragma("unroll 1") for (int j = (int)threadIdx.x % 32; j < (columns); j += 32)
#define SGB_SYNC() __syncthreads()
#define SGB_SHARED_STEP static __device__ __noinline__
#else
#define SGB_EACH(i, count) for (int i = 0; i < (count); i++)
#define SGB_EACH_ROW SGB_EACH
#define SGB_EACH_COLUMN SGB_EACH
#define SGB_SYNC() (void)0
#define SGB_SHARED_STEP static inline
#endif
// NOLINTEND(bugprone-macro-parentheses)

// A cell goes to the same thread in every such loop, so those need no SGB_SYNC() between them.
#define SGB_EACH_CELL(i, j, rows, columns) SGB_EACH_ROW(i, rows) SGB_EACH_COLUMN(j, columns)

typedef struct {
    const SgbDeltaArgs *args;
    float *room;
    void *host; // for a CPU's sgb_multiply()
} SgbTeam;

// Its values are ones that the tensors' type holds.
typedef struct {
    const float *at;
    int row, column;
} SgbOperand;

SGB_INLINE SgbOperand sgb_as_it_lies(const float *at, int pitch) {
    const SgbOperand operand = {at, pitch, 1};
    return operand;
}

SGB_INLINE SgbOperand sgb_flipped(const float *at, int pitch) {
    const SgbOperand operand = {at, 1, pitch};
    return operand;
}

enum { SGB_AFRESH, SGB_CONTINUED };

// The chains of out[m][pitch] = a[m][k] b[k][n]. It synchronises the team before and after.
SGB_SHARED_STEP void sgb_multiply(SgbTeam team, float *out, int pitch, SgbOperand a, SgbOperand b, int m,
                                  int n, int k, int start);

// The next floats of the room.
SGB_INLINE float *sgb_take(SgbTeam *team, int count) {
    team->room += count;
    return team->room - count;
}

SGB_INLINE SgbChunkRows sgb_dense_rows(uint64_t base, int pitch) {
    const SgbChunkRows rows = {base, 0, pitch, 0, 0, SGB_SIDE};
    return rows;
}

// to[count][pitch] = the rows' `width` columns from `first` on.
SGB_SHARED_STEP void sgb_load_rows(float *to, int pitch, SgbChunkRows rows, int type, int count, int first,
                                   int width) {
    SGB_EACH_ROW(i, count) {
        const uint64_t row = sgb_chunk_row(&rows, i);
        SGB_EACH_COLUMN(j, width)
        to[i * pitch + j] = row ? sgb_load(type, row + (uint64_t)((first + j) * sgb_type_size(type))) : 0.0F;
    }
}

// The reverse, for the rows that the call has.
SGB_SHARED_STEP void sgb_store_rows(const float *from, int pitch, SgbChunkRows rows, int type, int count,
                                    int first, int width) {
    SGB_EACH_ROW(i, count) {
        const uint64_t row = i < rows.first ? 0 : sgb_chunk_row(&rows, i);
        SGB_EACH_COLUMN(j, row ? width : 0)
        sgb_store(type, row + (uint64_t)((first + j) * sgb_type_size(type)), from[i * pitch + j]);
    }
}

// The call's rows of a matrix in the state.
SGB_INLINE SgbChunkRows sgb_open_rows(const SgbDeltaArgs *args, SgbChunk chunk, int head, int offset,
                                      int pitch) {
    const SgbChunkRows rows = {
        sgb_head_state(args, chunk.state, head) + (uint64_t)offset, 0, pitch, 0, chunk.first, chunk.end};
    return rows;
}

SGB_INLINE int sgb_width_of(int whole, int part) {
    return sgb_between(whole - part * SGB_SIDE, 0, SGB_SIDE);
}

#endif
