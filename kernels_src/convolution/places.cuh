// The places of an implicit GEMM's rows, columns and terms, and how a block moves atoms of 64 x 64 elements.
#pragma once

#include "arch/ptx.cuh"
#include "convolution/implicit.h"

// An element exists unless its two places share a flag. A position flags the taps that miss from it, and a
// tap flags itself. Each kind of place has one of the last two flags, or if it lies past the end both.
struct alignas(8) Place {
    int offset;
    uint32_t flags;
};
constexpr uint32_t OF_ROW = 1U << 30, OF_COLUMN = 1U << 31; // of an atom

SGB_INLINE Place within(bool exists, uint32_t kind, int offset, uint32_t taps = 0) {
    return {exists ? offset : 0, exists ? kind | taps : ~0U};
}

// Of a position or a tap.
struct Point {
    int entry, at[3];
};

SGB_INLINE Point position_of(const SgbImplicitArgs &args, uint32_t number) {
    Point point;
#pragma unroll
    for (int i = 2; i >= 0; i--)
        point.at[i] = sgb_take_digit(&number, &args.axes[i].extent);
    point.entry = (int)number;
    return point;
}

// Coordinates outside the array may overflow, and those of the other place then bring them back.
template <int ARRAY>
SGB_INLINE int offset_of(const SgbImplicitArgs &args, const Point &point) {
    uint32_t cell = 0;
#pragma unroll
    for (int i = 0; i < 3; i++) {
        const SgbAxis &axis = args.convolution.axes[i];
        cell = cell * (ARRAY == SGB_TO_MAPS     ? axis.map
                       : ARRAY == SGB_TO_IMAGES ? axis.image
                                                : axis.taps)
                          .value +
               point.at[i];
    }
    return (int)((uint32_t)point.entry * args.arrays[ARRAY].entry + cell * args.arrays[ARRAY].cell);
}

// The flags of an axis's taps, apart from those whose distances lie from `least` to `most`.
SGB_INLINE uint32_t taps_outside(const SgbImplicitArgs &args, int i, int least, int most) {
    const SgbGemmAxis &axis = args.axes[i];
    if (axis.first_bit < 0)
        return 0;
    const uint32_t taps = args.convolution.axes[i].taps.value, dilation = axis.dilation.value;
    const uint32_t first = sgb_min(sgb_divide(sgb_max(least, 0) + dilation - 1, &axis.dilation), taps);
    const uint32_t end = sgb_min(sgb_divide(sgb_max(most, -1) + dilation, &axis.dilation), taps);
    return (((1U << first) - 1) | ((1U << taps) - (1U << end))) << axis.first_bit;
}

SGB_INLINE uint32_t flag_of(const SgbImplicitArgs &args, int i, int tap) {
    return args.axes[i].first_bit < 0 ? 0 : 1U << (args.axes[i].first_bit + tap);
}

// Where the window of a map's position starts in the images.
SGB_INLINE Place window_of(const SgbImplicitArgs &args, bool exists, Point point) {
    uint32_t missed = 0;
#pragma unroll
    for (int i = 0; i < 3; i++) {
        const SgbAxis &axis = args.convolution.axes[i];
        point.at[i] = sgb_seen(&axis, point.at[i], 0);
        missed |= taps_outside(args, i, -point.at[i], (int)axis.image.value - 1 - point.at[i]);
    }
    return within(exists, OF_ROW, offset_of<SGB_TO_IMAGES>(args, point), missed);
}

// An element of a window and of a filter.
struct Element {
    Place in_window, in_filter;

    SGB_METHOD Element(const SgbImplicitArgs &args, uint32_t number) {
        const SgbConvolutionArgs &convolution = args.convolution;
        const bool exists = number < convolution.channels.value * args.taps.value;
        const uint32_t inner =
            sgb_take_digit(&number, args.taps_outermost ? &convolution.channels : &args.taps);
        const uint32_t channel = args.taps_outermost ? inner : number;
        uint32_t tap = args.taps_outermost ? number : inner, flags = 0;
        const SgbArray &weight = args.arrays[SGB_TO_WEIGHT];
        in_filter = within(exists, OF_COLUMN, (int)(channel * weight.channel + tap * weight.cell));
        Point distance = {};
#pragma unroll
        for (int i = 2; i >= 0; i--) {
            const int own = sgb_take_digit(&tap, &convolution.axes[i].taps);
            distance.at[i] = own * convolution.axes[i].dilation;
            flags |= flag_of(args, i, own);
        }
        in_window = within(
            exists, OF_COLUMN,
            (int)(channel * args.arrays[SGB_TO_IMAGES].channel + offset_of<SGB_TO_IMAGES>(args, distance)),
            flags);
    }
};

constexpr int ATOM_BYTES = 64 * 128;

// The block moves DOWN x ACROSS atoms, one of which numbers is 1. `rows` and `columns` are tables of places
// in shared memory. A thread has two runs of eight columns in each atom. A warp's runs lie along the columns
// if the array does, and otherwise along the rows.
template <int DOWN, int ACROSS>
struct Atoms {
    static constexpr int RUNS = 2 * DOWN * ACROSS;
    uint64_t base;
    const SgbArray &array;
    uint32_t tile, rows, columns;

    SGB_METHOD int row(int run) const {
        return (int)(array.along_columns ? threadIdx.x / 8 : lane_index()) + 32 * (DOWN > 1 ? run : run % 2);
    }
    SGB_METHOD int column(int run) const {
        return 8 * (int)(array.along_columns ? threadIdx.x % 8 : threadIdx.x / 32) +
               (ACROSS > 1 ? run / 2 * 64 : 0);
    }
    SGB_METHOD uint32_t in_tile(int run) const {
        return tile + swizzled<128>(row(0), 2 * column(0)) + run * (ATOM_BYTES / 2);
    }

    // Calls body(exists, address) for an element of a run.
    template <class Body>
    SGB_METHOD void visit(int run, int i, Body body) const {
        const Place down = shared_at<const Place>(rows + 8 * row(run)),
                    across = shared_at<const Place>(columns + 8 * (column(run) + i));
        body(!(down.flags & across.flags), base + 2ULL * ((uint32_t)down.offset + (uint32_t)across.offset));
    }

    // Commit the copies after it.
    SGB_METHOD void load() const {
        if (array.by_eights) {
            bool exist[RUNS];
            uint64_t from[RUNS];
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                visit(run, 0, [&](bool exists, uint64_t address) {
                    exist[run] = exists, from[run] = exists ? address : base;
                });
#pragma unroll
            for (int run = 0; run < RUNS; run++)
                copy_chunk_or_zeros(in_tile(run), from[run], exist[run]);
            return;
        }
        uint32_t halves[RUNS][8];
#pragma unroll
        for (int i = 0; i < 8 * RUNS; i++)
            visit(i % RUNS, i / RUNS, [&](bool exists, uint64_t address) {
                halves[i % RUNS][i / RUNS] = exists ? global_at<const uint16_t>(address) : 0;
            });
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            Chunk words;
#pragma unroll
            for (int i = 0; i < 4; i++)
                words.at[i] = permuted(halves[run][2 * i], halves[run][2 * i + 1], 0x5410);
            shared_at<Chunk>(in_tile(run)) = words;
        }
    }

    SGB_METHOD void store() const {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            const Chunk words = shared_at<const Chunk>(in_tile(run));
            if (array.by_eights)
                visit(run, 0, [&](bool exists, uint64_t address) {
                    if (exists)
                        global_at<Chunk>(address) = words;
                });
#pragma unroll
            for (int i = 0; i < 8 && !array.by_eights; i++)
                visit(run, i, [&](bool exists, uint64_t address) {
                    if (exists)
                        global_at<uint16_t>(address) = (uint16_t)(words.at[i / 2] >> i % 2 * 16);
                });
        }
    }
};
