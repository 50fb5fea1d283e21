// The convolution's kernels, the layouts that suit them, and their launches.
#include <stdio.h>

#include "ops/convolution/convolution.h"

// The direct kernels come first. An implicit GEMM has a slot for each result, width and type.
enum { SLOT_TRANSPOSE = 3, SLOT_SUM, FIRST_GEMM, SLOTS = FIRST_GEMM + 3 * 4 };
enum { MOST_PARTIAL_BYTES = 128 << 20 };

typedef struct {
    int columns;    // of a tile
    int transposed; // has bit 1 << SGB_TO_ for each operand that is copied into the other layout
    int segments;   // in a launch
    uint64_t copies[3], partials, totals; // in the workspace
} Choice;
SGB_CHOICE(Choice);

static int stage_bytes(int columns) {
    return 2 * SGB_IMPLICIT_STEP * (SGB_IMPLICIT_ROWS + columns);
}

// Two blocks share a multiprocessor if it has the room.
static int count_stages(const SgbDevice *device, int columns) {
    const int64_t room = device->shared_bytes / 2 - 1024 - SGB_IMPLICIT_PLACE_BYTES;
    return (int)sgb_min(sgb_max(room / stage_bytes(columns), 2), 4);
}

static int gemm_bytes(const SgbDevice *device, int columns) {
    return count_stages(device, columns) * stage_bytes(columns) + SGB_IMPLICIT_PLACE_BYTES;
}

static int count_slots(void) {
    return SLOTS;
}

// The images' totals take as many registers as their chains, so their tile is never wide.
static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[] = {"maps", "images", "weight", "transpose", "sum_segments"};
    static const char *const FILES[] = {"convolution/transpose.cu", "convolution/sum_segments.cu",
                                        "convolution/implicit.cu"};
    const int gemm = slot - FIRST_GEMM, columns = gemm / 2 % 2 ? 128 : 64;
    sgb_start_spec(spec, SGB_FAMILY_CONVOLUTION, slot, "",
                   slot < SLOT_TRANSPOSE ? "convolution/direct.cu"
                                         : FILES[sgb_min(slot - SLOT_TRANSPOSE, 2)]);
    sgb_define(spec, "RESULT", gemm < 0 ? slot : gemm / 4);
    if (gemm < 0) {
        snprintf(spec->info.name, sizeof spec->info.name, "convolution_%s", NAMES[slot]);
        return true;
    }
    snprintf(spec->info.name, sizeof spec->info.name, "convolution_gemm_%s_%d_%s", NAMES[gemm / 4], columns,
             gemm % 2 ? "f16" : "bf16");
    spec->info.tier = SGB_TIER_TENSOR;
    spec->info.threads = SGB_IMPLICIT_THREADS;
    sgb_define(spec, "TYPE", gemm % 2 ? SGB_TYPE_F16 : SGB_TYPE_BF16);
    sgb_define(spec, "COLUMNS", columns);
    sgb_define(spec, "HAS_WGMMA", sgb_has_wgmma(device));
    sgb_define(spec, "STAGES", count_stages(device, columns));
    sgb_define(spec, "SHARED_BYTES", spec->info.shared_bytes = gemm_bytes(device, columns));
    return gemm / 4 != SGB_TO_IMAGES || columns == 64;
}

const SgbKernelTable sgb_convolution_kernels = {count_slots, describe, sgb_no_variant};

// Of an array as [entries, channels, cells].
typedef struct {
    int64_t entries, channels, cells;
} Sizes;

static Sizes sizes_of(const SgbConvolutionArgs *args, int array) {
    const int64_t groups = args->groups.value;
    return array == SGB_TO_MAPS ? (Sizes){args->batch, groups * args->filters.value, args->map_cells}
           : array == SGB_TO_IMAGES
               ? (Sizes){args->batch, groups * args->channels.value, args->image_cells}
               : (Sizes){groups * args->filters.value, args->channels.value, args->tap_cells};
}

SgbArray sgb_convolution_array(const SgbConvolutionArgs *args, int array, bool channels_last) {
    const uint64_t bases[] = {args->maps, args->images, args->weight};
    const Sizes sizes = sizes_of(args, array);
    const int64_t entry = sizes.channels * sizes.cells, channel = channels_last ? 1 : sizes.cells;
    const int64_t group =
        array == SGB_TO_WEIGHT ? args->filters.value * entry : sizes.channels / args->groups.value * channel;
    return (SgbArray){bases[array], (int32_t)group, (int32_t)entry, (int32_t)channel,
                      (int32_t)(channels_last ? sizes.channels : 1)};
}

// Whether a GEMM could move the array by eights in that layout. The maps' terms run across taps.
static bool goes_by_eights(const SgbConvolutionArgs *args, int array, bool channels_last) {
    const int64_t channels = (array == SGB_TO_MAPS ? args->filters : args->channels).value;
    if (args->result == SGB_TO_MAPS && array != SGB_TO_MAPS && args->tap_cells > 1)
        return array == SGB_TO_WEIGHT && !channels_last && channels * args->tap_cells % 8 == 0;
    return channels % 8 == 0 && (channels_last || sizes_of(args, array).cells == 1);
}

static int64_t count_columns(const SgbConvolutionArgs *args) {
    return (args->result == SGB_TO_IMAGES ? args->channels : args->filters).value;
}

// An operand that goes by single elements should have its neighbouring positions together.
static bool should_transpose(const SgbConvolutionArgs *args, int array, int columns) {
    const bool last = args->channels_last >> array & 1;
    const Sizes sizes = sizes_of(args, array);
    const bool reused = array == SGB_TO_WEIGHT || args->result == SGB_TO_WEIGHT || args->tap_cells > 1 ||
                        count_columns(args) > 2 * columns;
    if (array == args->result || sizes.cells == 1 || sizes.channels == 1 || goes_by_eights(args, array, last))
        return false;
    return goes_by_eights(args, array, !last) ? reused : last && array != SGB_TO_WEIGHT && sizes.channels > 4;
}

static int64_t extent_of(const SgbConvolutionArgs *args, const SgbAxis *axis) {
    return args->result == SGB_TO_IMAGES ? sgb_ceil_div(axis->image.value, axis->stride.value)
                                         : axis->map.value;
}

static int64_t count_positions(const SgbConvolutionArgs *args) {
    return args->batch * extent_of(args, &args->axes[0]) * extent_of(args, &args->axes[1]) *
           extent_of(args, &args->axes[2]);
}

static int64_t count_row_tiles(const SgbConvolutionArgs *args) {
    return sgb_ceil_div(args->result == SGB_TO_WEIGHT ? (int64_t)args->channels.value * args->tap_cells
                                                      : count_positions(args),
                        SGB_IMPLICIT_ROWS);
}

// For the weight, of one segment.
static int64_t count_tiles(const SgbConvolutionArgs *args, int columns) {
    int64_t tiles = count_row_tiles(args) * args->groups.value * sgb_ceil_div(count_columns(args), columns);
    for (int i = 0; i < 3 && args->result == SGB_TO_IMAGES; i++)
        tiles = sgb_times(tiles, args->axes[i].stride.value);
    return tiles;
}

int32_t sgb_choose_convolution(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbConvolutionArgs *args = problem;
    Choice *chosen = choice;
    *chosen = (Choice){64, .segments = 1};
    if (!args->on_tensor_cores)
        return SGB_OK;
    if (count_tiles(args, 64) > SGB_MAX_UNITS)
        return sgb_uncovered(&planner->force, "a convolution of %" PRId64 " tiles", count_tiles(args, 64));
    if (args->result == SGB_TO_WEIGHT) {
        const int64_t bytes = sgb_round_up(4 * sgb_weight_cells(args), SGB_WORKSPACE_ALIGNMENT),
                      segments = sgb_count_weight_segments(args);
        const int64_t room = sgb_min(sgb_min(sgb_spare_bytes(planner), MOST_PARTIAL_BYTES) / bytes,
                                     SGB_MAX_UNITS / count_tiles(args, 64));
        chosen->segments = (int)sgb_max(segments <= room ? segments : room - 1, 1);
        chosen->totals = sgb_reserve(planner, chosen->segments < segments ? bytes : 0);
        chosen->partials = sgb_reserve(planner, chosen->segments * bytes);
    }
    if (args->result != SGB_TO_IMAGES && count_columns(args) > 64 &&
        count_tiles(args, 128) * chosen->segments >= planner->device->multiprocessors)
        chosen->columns = 128;
    for (int array = 0; array < 3; array++) {
        const Sizes sizes = sizes_of(args, array);
        const int64_t bytes = 2 * sizes.entries * sizes.channels * sizes.cells;
        if (bytes && bytes <= sgb_spare_bytes(planner) && should_transpose(args, array, chosen->columns)) {
            chosen->transposed |= 1 << array;
            chosen->copies[array] = sgb_reserve(planner, bytes);
        }
    }
    return SGB_OK;
}

static void emit_direct(SgbSink *sink, const SgbConvolutionArgs *args) {
    const bool maps = args->result == SGB_TO_MAPS;
    SgbStep step;
    sgb_start_step(&step, args->result, args, sizeof *args);
    if (args->result == SGB_TO_WEIGHT) {
        step.block[0] = SGB_CONVOLUTION_LANES;
        step.grid[0] = (uint32_t)sgb_weight_cells(args);
        step.shared_bytes = 4 * SGB_CONVOLUTION_LANES;
    } else {
        sgb_spread_over_cells(&step, args->batch,
                              (int64_t)args->groups.value * (maps ? args->filters : args->channels).value,
                              32 * sgb_ceil_div(maps ? args->map_cells : args->image_cells, 128));
    }
    sgb_emit(sink, SGB_FAMILY_CONVOLUTION, &step);
}

// Copies the array into the other layout first, if that was chosen.
static SgbArray emit_layout(SgbSink *sink, const SgbConvolutionArgs *args, const Choice *choice, int array) {
    const bool last = args->channels_last >> array & 1, transposed = choice->transposed >> array & 1;
    SgbArray found = sgb_convolution_array(args, array, last != transposed);
    if (transposed) {
        const Sizes sizes = sizes_of(args, array);
        const int32_t rows = (int32_t)(last ? sizes.cells : sizes.channels),
                      columns = (int32_t)(last ? sizes.channels : sizes.cells);
        const SgbTransposeArgs copy = {sink->workspace + choice->copies[array],
                                       found.base,
                                       rows,
                                       columns,
                                       sgb_divisor(sgb_ceil_div(columns, SGB_TRANSPOSED_SIDE)),
                                       sgb_divisor(sgb_ceil_div(rows, SGB_TRANSPOSED_SIDE))};
        SgbStep step;
        sgb_start_step(&step, SLOT_TRANSPOSE, &copy, sizeof copy);
        step.support = true;
        step.grid[0] = (uint32_t)(sizes.entries * copy.across.value * copy.down.value);
        step.block[0] = SGB_IMPLICIT_THREADS;
        step.shared_bytes = SGB_TRANSPOSED_BYTES;
        sgb_emit(sink, SGB_FAMILY_CONVOLUTION, &step);
        found.base = copy.to;
    }
    found.by_eights = found.base % 16 == 0 && goes_by_eights(args, array, last != transposed);
    found.along_columns = found.by_eights || array == SGB_TO_WEIGHT || (found.channel == 1 && found.cell > 4);
    return found;
}

static void describe_axes(SgbImplicitArgs *gemm) {
    const SgbConvolutionArgs *args = &gemm->convolution;
    for (int i = 0, bits = 0; i < 3; i++) {
        const SgbAxis *axis = &args->axes[i];
        int64_t divisor = axis->dilation; // the greatest that it has in common with the stride
        for (int64_t other = axis->stride.value, rest = 0; other; divisor = other, other = rest)
            rest = divisor % other;
        gemm->axes[i] =
            (SgbGemmAxis){sgb_divisor(axis->dilation), sgb_divisor(extent_of(args, axis)),
                          sgb_meets_edge(args, axis) ? bits : -1, (int32_t)(axis->stride.value / divisor)};
        bits += sgb_meets_edge(args, axis) ? (int)axis->taps.value : 0;
    }
}

void sgb_emit_convolution(SgbSink *sink, const void *problem, const void *choice) {
    const SgbConvolutionArgs *args = problem;
    const Choice *chosen = choice;
    if (!args->on_tensor_cores) {
        emit_direct(sink, args);
        return;
    }
    const bool weight = args->result == SGB_TO_WEIGHT;
    const int32_t segments = weight ? sgb_count_weight_segments(args) : 1;
    SgbImplicitArgs gemm = {*args,
                            .taps = sgb_divisor(args->tap_cells),
                            sgb_divisor(sgb_ceil_div(count_columns(args), chosen->columns)),
                            sgb_divisor(count_row_tiles(args)),
                            sgb_divisor(sgb_ceil_div(args->filters.value, SGB_IMPLICIT_STEP)),
                            (int32_t)count_positions(args),
                            .partials = sink->workspace + chosen->partials,
                            sink->workspace + chosen->totals};
    describe_axes(&gemm);
    for (int array = 0; array < 3; array++)
        gemm.arrays[array] = emit_layout(sink, args, chosen, array);
    gemm.taps_outermost = weight && gemm.arrays[SGB_TO_IMAGES].by_eights;
    do {
        SgbStep step;
        gemm.segments = (int32_t)sgb_min(chosen->segments, segments - gemm.first_segment);
        gemm.is_last = gemm.first_segment + gemm.segments == segments;
        sgb_start_step(&step,
                       FIRST_GEMM + 4 * args->result + 2 * (chosen->columns == 128) +
                           (args->type == SGB_TYPE_F16),
                       &gemm, sizeof gemm);
        step.grid[0] = (uint32_t)(count_tiles(args, chosen->columns) * gemm.segments);
        step.block[0] = SGB_IMPLICIT_THREADS;
        step.shared_bytes = (uint32_t)gemm_bytes(sink->device, chosen->columns);
        if (gemm.segments)
            sgb_emit(sink, SGB_FAMILY_CONVOLUTION, &step);
        sgb_start_step(&step, SLOT_SUM, &gemm, sizeof gemm);
        step.support = true;
        step.grid[0] = (uint32_t)sgb_ceil_div(sgb_weight_cells(args), SGB_IMPLICIT_THREADS);
        step.block[0] = SGB_IMPLICIT_THREADS;
        if (weight)
            sgb_emit(sink, SGB_FAMILY_CONVOLUTION, &step);
        gemm.first_segment += gemm.segments;
    } while (!gemm.is_last && sink->status == SGB_OK);
}
