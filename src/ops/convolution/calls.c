// The convolution's entry point and its checks.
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

static int32_t check_tier(const SgbConvolution *c, SgbConvolutionArgs *args) {
    SGB_TRY(sgb_check_tier(c->tier, c->dtype));
    const bool tensor = c->tier == SGB_TIER_TENSOR;
    if (c->channels_last > 7U * tensor || (c->piece && !tensor))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "channels_last is 0x%" PRIx32 " and piece %" PRId64
                        ", but both are for tensor cores, and the first has three bits",
                        c->channels_last, c->piece);
    if (c->piece < 0 || (c->piece > args->map_cells && c->piece % args->map_cells))
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "piece is %" PRId64 ", neither a part of a map's %" PRId32
                        " positions nor whole maps",
                        c->piece, args->map_cells);
    const int64_t largest = sgb_times(sgb_times(sgb_max(c->batch, 1), c->groups),
                                      sgb_max(c->channels * args->image_cells, c->filters * args->map_cells));
    int64_t edge_taps = 0, phased = sgb_max(c->batch, 1);
    for (int i = 0; i < SGB_CONVOLUTION_RANK; i++) {
        edge_taps += sgb_meets_edge(args, &args->axes[i]) ? c->taps[i] : 0;
        phased = sgb_times(phased, sgb_round_up(c->image_sizes[i], c->stride[i]));
    }
    if (tensor && (sgb_max(largest, phased) > SGB_CONVOLUTION_MOST_ELEMENTS ||
                   edge_taps > SGB_CONVOLUTION_MOST_EDGE_TAPS))
        return sgb_fail(SGB_ERR_UNCOVERED,
                        "an array has %" PRId64 " elements and %" PRId64
                        " taps meet an edge, but tensor cores take 2^30 and 30",
                        sgb_max(largest, phased), edge_taps);
    const int64_t all = tensor ? sgb_max(c->batch, 1) * args->map_cells : 0;
    args->on_tensor_cores = tensor;
    args->channels_last = (int32_t)c->channels_last;
    args->piece = (int32_t)(c->piece ? sgb_min(c->piece, all) : all);
    return SGB_OK;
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
    SGB_TRY(check_tier(c, args));
    const int size = sgb_type_size(c->dtype);
    const int64_t channels = c->groups * c->channels, filters = c->groups * c->filters;
    const int64_t image = channels * args->image_cells, map = filters * args->map_cells;
    const SgbRegion regions[] = {sgb_matrix_region("maps", c->maps, size, c->batch, map, map),
                                 sgb_matrix_region("images", c->images, size, c->batch, image, image),
                                 sgb_matrix_region("weight", c->weight, size, 1, weights, weights)};
    outline->guarantee = sgb_fixed_order(c->tier, c->dtype);
    for (int i = 0; i < (int)SGB_COUNT(regions); i++)
        SGB_TRY((i == c->result ? sgb_writes : sgb_reads)(outline, regions[i]));
    return sgb_reads(
        outline, sgb_optional_vector("bias", c->bias, size, c->result == SGB_TO_MAPS ? filters : channels));
}

SGB_DESCRIPTOR(SgbConvolution, force, offsetof(SgbConvolution, force), .images = 1, .maps = 1, .weight = 1,
               .bias = 1);
SGB_OPERATION(convolution, SgbConvolution, SgbConvolutionArgs, SGB_FAMILY_CONVOLUTION, check,
              sgb_cpu_convolution, sgb_choose_convolution, sgb_emit_convolution);

const SgbOp sgb_convolution_op = {"convolution", SGB_FAMILY_CONVOLUTION, &sgb_convolution_kernels,
                                  (const SgbOperation *const[]){&convolution_operation, NULL}};
