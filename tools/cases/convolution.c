// The cases of the convolution.
#include "harness/table.h"

static void draw_sizes(SgbConvolution *v, int rank, uint64_t *random) {
    v->batch = random_between(random, 0, 9) ? random_between(random, 1, 3) : 0;
    v->groups = random_between(random, 1, 3);
    v->channels = random_between(random, 1, 2);
    v->filters = random_between(random, 1, 3);
    for (int i = SGB_CONVOLUTION_RANK - rank; i < SGB_CONVOLUTION_RANK; i++) {
        v->taps[i] = random_between(random, 1, 5 - rank);
        v->stride[i] = random_between(random, 1, 3);
        v->padding[i] = random_between(random, 0, 3);
        v->dilation[i] = random_between(random, 1, 2);
        v->map_sizes[i] = 1 + random_size(random, 9 / rank);
        v->image_sizes[i] = sgb_max(v->map_sizes[i] * v->stride[i] + random_between(random, -4, 4), 1);
    }
}

static const char *const RESULTS[] = {"maps", "images", "weight"};

static void add_arrays(Case *c, Values values, bool has_bias, int offset) {
    SgbConvolution *v = c->descriptor;
    const uint64_t *const fields[] = {&v->maps, &v->images, &v->weight};
    const int64_t size = sgb_type_size(v->dtype),
                  planes[] = {v->groups * v->filters, v->groups * v->channels};
    int64_t counts[] = {v->batch * planes[0], v->batch * planes[1], planes[0] * v->channels};
    for (int i = 0; i < SGB_CONVOLUTION_RANK; i++)
        counts[0] *= v->map_sizes[i], counts[1] *= v->image_sizes[i], counts[2] *= v->taps[i];
    case_describe(c, "the %s, of %d, %d and %d elements, tier %d, layouts %d, values %d", RESULTS[v->result],
                  (int)counts[0], (int)counts[1], (int)counts[2], v->tier, (int)v->channels_last, values);
    for (int i = 0; i < 3; i++)
        if (i == v->result)
            case_output(c, RESULTS[i], fields[i], counts[i] * size, offset);
        else
            fill_matrix(c, case_input(c, RESULTS[i], fields[i], counts[i] * size, offset), v->dtype, 1,
                        counts[i], 0, values, (uint64_t)i);
    if (v->result != SGB_CONVOLUTION_WEIGHT && has_bias)
        fill_matrix(c, case_input(c, "bias", &v->bias, planes[v->result] * size, 0), v->dtype, 1,
                    planes[v->result], 0, values, 3);
}

// With the row's option there are many tiles and several segments.
static bool make_gemm(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const bool brief = draw->small || draw->row->use == DIGESTED, large = draw->row->option && !brief;
    const int rank = large ? 2 : 1 + draw->index / 6 % 3,
              whole = large || random_between(random, 0, 2) ? 8 : 1;
    SgbConvolution *v = case_start(c, "convolution",
                                   &(SgbConvolution){.image_sizes = {1, 1, 1},
                                                     {1, 1, 1},
                                                     {1, 1, 1},
                                                     {1, 1, 1},
                                                     {0},
                                                     {1, 1, 1},
                                                     draw->index % 3,
                                                     SGB_BF16 + draw->index / 3 % 2,
                                                     .tier = SGB_TIER_TENSOR});
    draw_sizes(v, rank, random);
    const bool pointwise = random_one_in(random, 4), unpadded = random_one_in(random, 3);
    for (int i = SGB_CONVOLUTION_RANK - rank; i < SGB_CONVOLUTION_RANK; i++) {
        v->taps[i] = pointwise ? 1 : v->taps[i];
        v->padding[i] = unpadded ? 0 : v->padding[i];
        v->map_sizes[i] = large ? random_between(random, 56, 72) : sgb_min(v->map_sizes[i], brief ? 5 : 300);
        v->image_sizes[i] = sgb_max((v->map_sizes[i] - 1) * v->stride[i] + (v->taps[i] - 1) * v->dilation[i] +
                                        1 - 2 * v->padding[i] + random_between(random, unpadded ? 0 : -1, 2),
                                    1);
    }
    v->batch = large ? 6 : v->batch;
    v->groups = large ? 3 : v->groups;
    v->channels = large ? 64 : whole * random_between(random, 1, (brief ? 24 : 160) / whole);
    v->filters = large ? 136 : whole * random_between(random, 1, (brief ? 80 : 160) / whole);
    v->channels_last = (uint32_t)random_between(random, 0, 7);
    const int64_t cells = v->map_sizes[0] * v->map_sizes[1] * v->map_sizes[2],
                  pieces[] = {0, 2 * cells, random_between(random, (cells + 3) / 4, cells)};
    v->piece = pieces[random_between(random, 0, 2)];
    add_arrays(c, large ? VALUES_ORDINARY : random_values(random), random_one_in(random, 2),
               !large && random_one_in(random, 8) ? 2 : 0);
    return true;
}

// When it is timed, M sequences of K channels and length N meet depthwise filters of four taps.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const Shape s = timed ? draw->shape : (Shape){1, 1, 1};
    SgbConvolution *v = case_start(c, "convolution",
                                   &(SgbConvolution){.batch = s.m,
                                                     s.k,
                                                     1,
                                                     1,
                                                     {1, 1, s.n},
                                                     {1, 1, s.n},
                                                     {1, 1, 4},
                                                     {1, 1, 1},
                                                     {0, 0, 3},
                                                     {1, 1, 1},
                                                     draw->index % 3,
                                                     (draw->index / 3 + 1) % 3});
    if (!timed)
        draw_sizes(v, 1 + draw->index / 9 % 3, random);
    add_arrays(c, timed ? VALUES_ORDINARY : random_values(random), draw->index % 2, 0);
    c->label = (Label){RESULTS[v->result], v->dtype, SGB_TIER_SCALAR, s.m, s.k, s.n, .bytes = case_bytes(c)};
    return true;
}

const Row convolution_rows[] = {
    {"random shapes", EACH_VARIANT, make, 324, 55},
    {"implicit GEMMs", COMPARED, make_gemm, 360, 37},
    {"implicit GEMMs of many tiles", COMPARED, make_gemm, 18, .option = 1},
    {"digest", DIGESTED, make, 54},
    {"digest", DIGESTED, make_gemm, 36, .tier = SGB_TIER_TENSOR},
    {"convolution", TIMED, make, 3, .shapes = (const Shape[]){{4, 4096, 2048}, {0}}},
    {NULL}};
