// Where the elements of a convolution's implicit GEMM lie. The host and the device both compile this file.
//
//   result   rows              columns    terms
//   maps     map positions     filters    channels, and within each its taps
//   images   image positions   channels   filters, in a chain for each tap
//   weight   channels x taps   filters    map positions, in segments
//
// An operand's element lies at the sum of two places: that of its row or column, and that of its term.
#ifndef SGB_KERNELS_CONVOLUTION_IMPLICIT_H
#define SGB_KERNELS_CONVOLUTION_IMPLICIT_H

#include "convolution/args.h"

enum {
    SGB_IMPLICIT_ROWS = 128,
    SGB_IMPLICIT_STEP = 64,
    SGB_IMPLICIT_THREADS = 256,
    SGB_IMPLICIT_SEGMENT = 4096
};

// Besides its stages, a block has the places of its rows and columns, and of two batches of terms in each
// operand.
enum { SGB_IMPLICIT_PLACE_BYTES = 8 * (2 * SGB_IMPLICIT_ROWS + 4 * SGB_IMPLICIT_THREADS) };

// With strides in elements. An entry is an image, a map or a filter, and a cell is a position or a tap.
typedef struct {
    uint64_t base;
    int32_t group, entry, channel, cell;
    int32_t along_columns; // neighbouring columns of its atoms lie nearer than neighbouring rows
    int32_t by_eights;     // runs of eight of those are dense, and start on 16 bytes
} SgbArray;

typedef struct {
    SgbDivisor dilation;
    SgbDivisor extent; // of the positions that the GEMM counts: a map's, or those of one phase of an image
    int32_t first_bit; // of its taps among a place's flags, or -1 if no window meets an edge
    int32_t period;    // between the taps that reach one phase
} SgbGemmAxis;

// The images' positions fall into phases, by their coordinates modulo the strides. The same taps reach all of
// one.
typedef struct {
    SgbConvolutionArgs convolution;
    SgbArray arrays[3]; // by SGB_TO_
    SgbGemmAxis axes[3];
    SgbDivisor taps, column_tiles, row_tiles;
    SgbDivisor filter_steps;                  // of one tap
    int32_t positions;                        // of the batch
    int32_t taps_outermost;                   // in the weight's rows
    int32_t first_segment, segments, is_last; // of this launch
    uint64_t partials, totals; // f32 [segments, groups, filters, rows], and their sum over earlier launches
} SgbImplicitArgs;

// [matrices, rows, columns] to [matrices, columns, rows], in 16-bit elements.
typedef struct {
    uint64_t to, from;
    int32_t rows, columns;
    SgbDivisor across, down; // in tiles
} SgbTransposeArgs;

enum { SGB_TRANSPOSED_SIDE = 64, SGB_TRANSPOSED_BYTES = 2 * SGB_TRANSPOSED_SIDE * (SGB_TRANSPOSED_SIDE + 2) };

// Positions of the batch's maps. Some segments are empty.
typedef struct {
    int32_t first, count;
} SgbSegment;

SGB_INLINE int32_t sgb_pieces_restart(const SgbConvolutionArgs *args) {
    return args->piece < args->map_cells ? args->map_cells : args->piece;
}

SGB_INLINE int32_t sgb_segments_in_piece(const SgbConvolutionArgs *args) {
    return (args->piece + SGB_IMPLICIT_SEGMENT - 1) / SGB_IMPLICIT_SEGMENT;
}

SGB_INLINE SgbSegment sgb_weight_segment(const SgbConvolutionArgs *args, int32_t number) {
    const int32_t restart = sgb_pieces_restart(args), pieces = (restart + args->piece - 1) / args->piece;
    const int32_t piece = number / sgb_segments_in_piece(args), start = piece / pieces * restart;
    const int32_t within = piece % pieces * args->piece,
                  skipped = number % sgb_segments_in_piece(args) * SGB_IMPLICIT_SEGMENT;
    const int32_t left = sgb_between((int32_t)args->batch * args->map_cells - start, 0, restart) - within;
    const SgbSegment segment = {
        start + within + skipped,
        sgb_between(sgb_between(left, 0, args->piece) - skipped, 0, SGB_IMPLICIT_SEGMENT)};
    return segment;
}

// Up to the last that has positions.
SGB_INLINE int32_t sgb_count_weight_segments(const SgbConvolutionArgs *args) {
    const int32_t restart = sgb_pieces_restart(args), all = (int32_t)args->batch * args->map_cells;
    return all / restart * ((restart + args->piece - 1) / args->piece) * sgb_segments_in_piece(args) +
           (all % restart + SGB_IMPLICIT_SEGMENT - 1) / SGB_IMPLICIT_SEGMENT;
}

#endif
