// The direct convolution's entry point, checks and launches.
#include "sgemm_bi/convolution.h"

#include "ops/convolution/convolution.h"

enum { LARGEST = 1 << 29 }; // so that coordinates and cells fit an int

static int32_t check_size(const char *name, int64_t size, int64_t least) {
    return size >= least && size <= LARGEST
               ? SGB_OK
               : sgb_fail(SGB_ERR_INVALID_ARG, "%s is %" PRId64 ", outside %" PRId64 " to 2^29", name, size,
                          least);
}

static int32_t check_axis(const SgbConvolution *c, int i, SgbAxis *axis) {
    SGB_TRY(check_size("an image's size", c->image_sizes[i], 1));
    SGB_TRY(check_size("a map's size", c->map_sizes[i], 1));
    SGB_TRY(check_size("a number of taps", c->taps[i], 1));
    SGB_TRY(check_size("a stride", c->stride[i], 1));
    SGB_TRY(check_size("a padding", c->padding[i], 0));
    SGB_TRY(check_size("a dilation", c->dilation[i], 1));
    *axis = (SgbAxis){sgb_divisor(c->image_sizes[i]), sgb_divisor(c->map_sizes[i]), sgb_divisor(c->taps[i]),
                      sgb_divisor(c->stride[i]),      (int32_t)c->padding[i],       (int32_t)c->dilation[i]};
    return check_size("the span of the maps' taps",
                      c->map_sizes[i] * c->stride[i] + c->taps[i] * c->dilation[i], 1);
}

static int32_t count_cells(const char *name, const int64_t *sizes, int32_t *cells) {
    const int64_t count = sgb_times(sizes[0] * sizes[1], sizes[2]);
    *cells = (int32_t)sgb_min(count, LARGEST);
    return check_size(name, count, 1);
}

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbConvolution *c = descriptor;
    SgbConvolutionArgs *args = problem;
    SGB_TRY(sgb_check_choice("result", c->result, 0, SGB_CONVOLUTION_WEIGHT - (c->bias != 0),
                             "an SGB_CONVOLUTION_, and with a bias not the weight"));
    SGB_TRY(sgb_check_dtype("dtype", c->dtype));
    SGB_TRY(sgb_check_not_negative("batch", c->batch));
    SGB_TRY(check_size("groups", c->groups, 1));
    SGB_TRY(check_size("channels", c->channels, 1));
    SGB_TRY(check_size("filters", c->filters, 1));
    *args = (SgbConvolutionArgs){c->images,
                                 c->maps,
                                 c->weight,
                                 c->bias,
                                 c->batch,
                                 sgb_divisor(c->groups),
                                 sgb_divisor(c->channels),
                                 sgb_divisor(c->filters),
                                 .result = c->result,
                                 .type = c->dtype};
    for (int i = 0; i < SGB_CONVOLUTION_RANK; i++)
        SGB_TRY(check_axis(c, i, &args->axes[i]));
    SGB_TRY(count_cells("an image's number of cells", c->image_sizes, &args->image_cells));
    SGB_TRY(count_cells("a map's number of cells", c->map_sizes, &args->map_cells));
    SGB_TRY(count_cells("a filter's number of taps", c->taps, &args->tap_cells));
    const int64_t weights = sgb_times(c->groups * c->filters, c->channels * args->tap_cells);
    SGB_TRY(check_size("the weight's number of elements", weights, 1));
    const int size = sgb_type_size(c->dtype);
    const int64_t channels = c->groups * c->channels, filters = c->groups * c->filters;
    const int64_t image = channels * args->image_cells, map = filters * args->map_cells;
    const SgbRegion regions[] = {sgb_matrix_region("maps", c->maps, size, c->batch, map, map),
                                 sgb_matrix_region("images", c->images, size, c->batch, image, image),
                                 sgb_matrix_region("weight", c->weight, size, 1, weights, weights)};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    for (int i = 0; i < (int)SGB_COUNT(regions); i++)
        SGB_TRY((i == c->result ? sgb_writes : sgb_reads)(outline, regions[i]));
    return sgb_reads(
        outline, sgb_optional_vector("bias", c->bias, size, c->result == SGB_TO_MAPS ? filters : channels));
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbConvolutionArgs *args = problem;
    const bool maps = args->result == SGB_TO_MAPS;
    SgbStep step;
    (void)choice;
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

static const char *const NAMES[] = {"convolution_maps", "convolution_images", "convolution_weight"};

static int count_slots(void) {
    return SGB_COUNT(NAMES);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_CONVOLUTION, slot, NAMES[slot], "convolution/direct.cu");
    sgb_define(spec, "RESULT", slot);
    return true;
}

SGB_DESCRIPTOR(SgbConvolution, force, offsetof(SgbConvolution, force), .images = 1, .maps = 1, .weight = 1,
               .bias = 1);
SGB_OPERATION(convolution, SgbConvolution, SgbConvolutionArgs, SGB_FAMILY_CONVOLUTION, check,
              sgb_cpu_convolution, NULL, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_convolution_op = {"convolution", SGB_FAMILY_CONVOLUTION, &kernels,
                                  (const SgbOperation *const[]){&convolution_operation, NULL}};
