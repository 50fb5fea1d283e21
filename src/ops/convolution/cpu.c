// The direct convolution on the CPU, a run of one row at a time.
#include "cpu/runs.h"
#include "ops/convolution/convolution.h"

// `count` cells of a row, from x on.
typedef struct {
    int z, y, x, count;
} Run;

static inline uint64_t element(const SgbConvolutionArgs *args, uint64_t base, int64_t index) {
    return base + (uint64_t)(index * sgb_type_size(args->type));
}

static inline Run tap_at(const SgbConvolutionArgs *args, uint32_t cell) {
    const int x = sgb_take_digit(&cell, &args->axes[2].taps), y = sgb_take_digit(&cell, &args->axes[1].taps);
    return (Run){(int)cell, y, x, 1};
}

// What a run of a map sees of an image through a tap.
static inline void load_pixels(const SgbConvolutionArgs *args, int64_t plane, Run run, Run tap,
                               float *pixels) {
    const SgbAxis *axes = args->axes;
    const int z = sgb_seen(&axes[0], run.z, tap.z), y = sgb_seen(&axes[1], run.y, tap.y),
              x = sgb_seen(&axes[2], run.x, tap.x);
    const int64_t stride = axes[2].stride.value, width = axes[2].image.value;
    const int64_t first = sgb_ceil_div(sgb_max(-x, 0), stride),
                  end = sgb_min(sgb_ceil_div(sgb_max(width - x, 0), stride), run.count);
    sgb_fill_run(0.0F, run.count, pixels);
    if (first < end && sgb_is_inside(&axes[0], z) && sgb_is_inside(&axes[1], y))
        sgb_load_run(args->type,
                     element(args, args->images,
                             plane * args->image_cells + ((int64_t)z * axes[1].image.value + y) * width + x +
                                 first * stride),
                     stride * sgb_type_size(args->type), (int)(end - first), pixels + first);
}

static inline void sum_map(const SgbConvolutionArgs *args, int64_t plane, Run run, float *sums) {
    const int64_t channels = args->channels.value,
                  filter = plane % ((int64_t)args->groups.value * args->filters.value);
    float pixels[SGB_CPU_RUN];
    for (int64_t c = 0; c < channels; c++)
        for (int t = 0; t < args->tap_cells; t++) {
            const float weight = sgb_load(
                args->type, element(args, args->weight, (filter * channels + c) * args->tap_cells + t));
            load_pixels(args, plane / args->filters.value * channels + c, run, tap_at(args, (uint32_t)t),
                        pixels);
            for (int i = 0; i < run.count; i++)
                sums[i] = fmaf(weight, pixels[i], sums[i]);
        }
}

// A tap that does not reach a cell adds +0 to it, which changes nothing.
static inline void sum_image(const SgbConvolutionArgs *args, int64_t plane, Run run, float *sums) {
    const SgbAxis *axes = args->axes;
    const int64_t channels = args->channels.value, filters = args->filters.value, groups = plane / channels,
                  stride = axes[2].stride.value;
    float terms[SGB_CPU_RUN], copy[SGB_CPU_RUN];
    for (int t = 0; t < args->tap_cells; t++) {
        const Run tap = tap_at(args, (uint32_t)t);
        const int z = sgb_seer(&axes[0], run.z, tap.z), y = sgb_seer(&axes[1], run.y, tap.y),
                  offset = sgb_seen(&axes[2], 0, tap.x) - run.x;
        const int64_t first = sgb_ceil_div(sgb_max(-offset, 0), stride);
        const int count =
            (int)(sgb_min(sgb_ceil_div(sgb_max(run.count - offset, 0), stride), axes[2].map.value) - first);
        if (z < 0 || y < 0 || count <= 0)
            continue;
        sgb_fill_run(0.0F, count, terms);
        for (int64_t f = 0; f < filters; f++) {
            const int64_t weight =
                ((groups % args->groups.value * filters + f) * channels + plane % channels) *
                    args->tap_cells +
                t;
            const int64_t cell = (groups * filters + f) * args->map_cells +
                                 ((int64_t)z * axes[1].map.value + y) * axes[2].map.value + first;
            const float factor = sgb_load(args->type, element(args, args->weight, weight));
            const float *values = sgb_view_run(args->type, element(args, args->maps, cell),
                                               sgb_type_size(args->type), count, copy);
            for (int i = 0; i < count; i++)
                terms[i] = fmaf(factor, values[i], terms[i]);
        }
        for (int i = 0; i < count; i++)
            sums[offset + (first + i) * stride] += terms[i];
    }
}

// A task is a row of a map or of an image.
static void write_row(const void *problem, int64_t row) {
    const SgbConvolutionArgs *args = problem;
    const bool maps = args->result == SGB_TO_MAPS;
    const int64_t height = (maps ? args->axes[1].map : args->axes[1].image).value,
                  width = (maps ? args->axes[2].map : args->axes[2].image).value;
    const int64_t rows = (maps ? args->map_cells : args->image_cells) / width, plane = row / rows;
    const int64_t channel =
        plane % ((int64_t)args->groups.value * (maps ? args->filters : args->channels).value);
    const float bias = args->bias ? sgb_load(args->type, element(args, args->bias, channel)) : -0.0F;
    for (int x = 0; x < width; x += SGB_CPU_RUN) {
        const Run run = {(int)(row % rows / height), (int)(row % height), x,
                         (int)sgb_min(width - x, SGB_CPU_RUN)};
        float sums[SGB_CPU_RUN] = {0};
        if (maps)
            sum_map(args, plane, run, sums);
        else
            sum_image(args, plane, run, sums);
        for (int i = 0; i < run.count; i++)
            sums[i] += bias;
        sgb_store_run(args->type, element(args, maps ? args->maps : args->images, row * width + x),
                      sgb_type_size(args->type), run.count, sums);
    }
}

static void write_weight(const void *problem, int64_t index) {
    const SgbConvolutionArgs *args = problem;
    const int64_t channels = args->channels.value, filter = index / args->tap_cells / channels;
    const int height = (int)args->axes[1].map.value, width = (int)args->axes[2].map.value;
    const Run tap = tap_at(args, (uint32_t)(index % args->tap_cells));
    float lanes[SGB_CONVOLUTION_LANES] = {0}, pixels[SGB_CPU_RUN], copy[SGB_CPU_RUN];
    for (int64_t n = 0; n < args->batch; n++) {
        const int64_t map = n * args->groups.value * args->filters.value + filter;
        for (int cell = 0; cell < args->map_cells;) {
            const int lane = cell % SGB_CONVOLUTION_LANES, x = cell % width;
            const Run run = {cell / width / height, cell / width % height, x,
                             (int)sgb_min(width - x, SGB_CONVOLUTION_LANES - lane)};
            const float *values =
                sgb_view_run(args->type, element(args, args->maps, map * args->map_cells + cell),
                             sgb_type_size(args->type), run.count, copy);
            load_pixels(args, map / args->filters.value * channels + index / args->tap_cells % channels, run,
                        tap, pixels);
            for (int i = 0; i < run.count; i++)
                lanes[lane + i] = fmaf(values[i], pixels[i], lanes[lane + i]);
            cell += run.count;
        }
    }
    for (int half = SGB_CONVOLUTION_LANES / 2; half; half /= 2)
        for (int i = 0; i < half; i++)
            lanes[i] += lanes[i + half];
    sgb_store(args->type, element(args, args->weight, index), lanes[0]);
}

SGB_FUSED_TASK(write_row)
SGB_FUSED_TASK(write_weight)

int32_t sgb_cpu_convolution(const SgbCpu *cpu, const void *problem) {
    const SgbConvolutionArgs *args = problem;
    if (args->on_tensor_cores)
        return sgb_cpu_convolution_gemms(cpu, args);
    const bool maps = args->result == SGB_TO_MAPS;
    const int64_t width = (maps ? args->axes[2].map : args->axes[2].image).value,
                  filters = args->filters.value, channels = args->channels.value;
    if (args->result == SGB_TO_WEIGHT)
        sgb_cpu_for(cpu, sgb_weight_cells(args), SGB_CONVOLUTION_LANES + args->batch * args->map_cells,
                    write_weight_for(cpu), args);
    else
        sgb_cpu_for(cpu,
                    args->batch * args->groups.value *
                        (maps ? filters * args->map_cells : channels * args->image_cells) / width,
                    (32 + width) * args->tap_cells * (maps ? channels : filters), write_row_for(cpu), args);
    return SGB_OK;
}
