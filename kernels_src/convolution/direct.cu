// A direct convolution with the result SGB_RESULT. A thread takes OWN elements of a map or an image, a warp's
// width apart. A block takes an element of the weight.
#include "arch/ptx.cuh"
#include "common/cells.cuh"
#include "common/packed.cuh"
#include "convolution/args.h"

constexpr int OWN = 4;

struct Point {
    int z, y, x;

    // Of the cell of an image, a map or a filter.
    SGB_METHOD Point(const SgbConvolutionArgs &args, SgbDivisor SgbAxis::*size, uint32_t cell) {
        x = sgb_take_digit(&cell, &(args.axes[2].*size));
        y = sgb_take_digit(&cell, &(args.axes[1].*size));
        z = (int)cell;
    }
};

template <int TYPE>
struct Direct {
    const SgbConvolutionArgs &args;
    const SgbAxis &down = args.axes[0], &rows = args.axes[1], &across = args.axes[2];

    SGB_INLINE float load(uint64_t base, int64_t index) {
        return sgb_load(TYPE, base + index * sgb_type_size(TYPE));
    }

    SGB_METHOD float pixel(int64_t plane, Point at, Point tap) const {
        const int z = sgb_seen(&down, at.z, tap.z), y = sgb_seen(&rows, at.y, tap.y),
                  x = sgb_seen(&across, at.x, tap.x);
        const bool inside = sgb_is_inside(&down, z) && sgb_is_inside(&rows, y) && sgb_is_inside(&across, x);
        return inside ? load(args.images,
                             plane * args.image_cells + ((z * rows.image.value + y) * across.image.value + x))
                      : 0.0F;
    }

    // `channel` counts those of all groups.
    SGB_METHOD void write(int64_t n, uint32_t channel, int first) const {
        constexpr bool MAPS = SGB_RESULT == SGB_TO_MAPS;
        constexpr auto SIZE = MAPS ? &SgbAxis::map : &SgbAxis::image;
        const int cells = MAPS ? args.map_cells : args.image_cells;
        const SgbDivisor &own = MAPS ? args.filters : args.channels;
        uint32_t group = channel;
        const int member = sgb_take_digit(&group, &own);
        const int64_t groups = n * args.groups.value + group;
        const auto point = [&](int i) { return Point(args, SIZE, sgb_min(first + 32 * i, cells - 1)); };
        const Point at[OWN] = {point(0), point(1), point(2), point(3)};
        float sums[OWN] = {};
#pragma unroll 1
        for (uint32_t c = 0; c < (MAPS ? args.channels.value : 1); c++)
#pragma unroll 1
            for (int t = 0; t < args.tap_cells; t++) {
                const Point tap(args, &SgbAxis::taps, t);
                if constexpr (MAPS) {
                    const float weight =
                        load(args.weight, ((int64_t)channel * args.channels.value + c) * args.tap_cells + t);
#pragma unroll
                    for (int i = 0; i < OWN; i++)
                        sums[i] = fmaf(weight, pixel(groups * args.channels.value + c, at[i], tap), sums[i]);
                } else {
                    add_tap(groups,
                            ((int64_t)group * args.filters.value * own.value + member) * args.tap_cells + t,
                            at, tap, sums);
                }
            }
        const float bias = args.bias ? load(args.bias, channel) : -0.0F;
#pragma unroll
        for (int i = 0; i < OWN; i++)
            if (first + 32 * i < cells)
                sgb_store(TYPE,
                          (MAPS ? args.maps : args.images) +
                              ((groups * own.value + member) * cells + first + 32 * i) * sgb_type_size(TYPE),
                          sums[i] + bias);
    }

    SGB_METHOD void add_tap(int64_t groups, int64_t weight, const Point *at, Point tap, float *sums) const {
        int cells[OWN];
        float terms[OWN] = {};
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const int z = sgb_seer(&down, at[i].z, tap.z), y = sgb_seer(&rows, at[i].y, tap.y),
                      x = sgb_seer(&across, at[i].x, tap.x);
            cells[i] = (z | y | x) < 0 ? -1 : (int)((z * rows.map.value + y) * across.map.value + x);
        }
#pragma unroll 1
        for (uint32_t f = 0; f < args.filters.value;
             f++, weight += (int64_t)args.channels.value * args.tap_cells) {
            const float factor = load(args.weight, weight);
#pragma unroll
            for (int i = 0; i < OWN; i++)
                if (cells[i] >= 0)
                    terms[i] =
                        fmaf(factor,
                             load(args.maps, (groups * args.filters.value + f) * args.map_cells + cells[i]),
                             terms[i]);
        }
#pragma unroll
        for (int i = 0; i < OWN; i++)
            sums[i] += terms[i];
    }

    SGB_METHOD void write_weight() const {
        const Point tap(args, &SgbAxis::taps, blockIdx.x % args.tap_cells);
        uint32_t filter = blockIdx.x / args.tap_cells;
        const int channel = sgb_take_digit(&filter, &args.channels);
        const uint32_t group = sgb_divide(filter, &args.filters);
        float sum = 0.0F;
#pragma unroll 1
        for (int64_t n = 0; n < args.batch; n++) {
            const int64_t map = (n * args.groups.value * args.filters.value + filter) * args.map_cells;
            const int64_t plane = (n * args.groups.value + group) * args.channels.value + channel;
#pragma unroll 4
            for (int cell = (int)threadIdx.x; cell < args.map_cells; cell += SGB_CONVOLUTION_LANES)
                sum = fmaf(load(args.maps, map + cell), pixel(plane, Point(args, &SgbAxis::map, cell), tap),
                           sum);
        }
        float *lanes = &shared_at<float>(shared_start());
#pragma unroll 1
        for (uint32_t half = SGB_CONVOLUTION_LANES / 2; half; half /= 2) {
            if (threadIdx.x / half == 1)
                lanes[threadIdx.x] = sum;
            __syncthreads();
            sum += threadIdx.x < half ? lanes[threadIdx.x + half] : 0.0F;
        }
        if (threadIdx.x == 0)
            sgb_store(TYPE, args.weight + (int64_t)blockIdx.x * sgb_type_size(TYPE), sum);
    }
};

extern "C" __global__ void __launch_bounds__(256, __CUDA_ARCH__ < 1200 ? 0 : 2)
    SGB_KERNEL(const __grid_constant__ SgbConvolutionArgs args) {
    constexpr bool MAPS = SGB_RESULT == SGB_TO_MAPS;
    const int cells = MAPS ? args.map_cells : args.image_cells;
    pdl_wait();
    with_type(args.type, [&](auto type) {
        const Direct<type.value> direct = {args};
        if constexpr (SGB_RESULT == SGB_TO_WEIGHT)
            direct.write_weight();
        else
            for_each_cell(
                args.batch, (int64_t)args.groups.value * (MAPS ? args.filters : args.channels).value,
                (cells + 32 * OWN - 1) / (32 * OWN) * 32LL, [&](int64_t n, int64_t channel, int64_t thread) {
                    direct.write(n, (uint32_t)channel, (int)thread / 32 * 32 * OWN + (int)thread % 32);
                });
    });
}
