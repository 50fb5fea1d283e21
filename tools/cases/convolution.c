// The cases of the direct convolution.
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

// When it is timed, M sequences of K channels and length N meet depthwise filters of four taps.
static bool make(Case *c, Draw *draw) {
    static const char *const RESULTS[] = {"maps", "images", "weight"};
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
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    const uint64_t *const fields[] = {&v->maps, &v->images, &v->weight};
    const int64_t size = sgb_type_size(v->dtype),
                  planes[] = {v->groups * v->filters, v->groups * v->channels};
    int64_t counts[] = {v->batch * planes[0], v->batch * planes[1], planes[0] * v->channels};
    for (int i = 0; i < SGB_CONVOLUTION_RANK; i++)
        counts[0] *= v->map_sizes[i], counts[1] *= v->image_sizes[i], counts[2] *= v->taps[i];
    case_describe(c, "the %s, of %d, %d and %d elements, values %d", RESULTS[v->result], (int)counts[0],
                  (int)counts[1], (int)counts[2], values);
    for (int i = 0; i < 3; i++)
        if (i == v->result)
            case_output(c, RESULTS[i], fields[i], counts[i] * size, 0);
        else
            fill_matrix(c, case_input(c, RESULTS[i], fields[i], counts[i] * size, 0), v->dtype, 1, counts[i],
                        0, values, (uint64_t)i);
    if (v->result != SGB_CONVOLUTION_WEIGHT && draw->index % 2)
        fill_matrix(c, case_input(c, "bias", &v->bias, planes[v->result] * size, 0), v->dtype, 1,
                    planes[v->result], 0, values, 3);
    c->label = (Label){RESULTS[v->result], v->dtype, SGB_TIER_SCALAR, s.m, s.k, s.n, .bytes = case_bytes(c)};
    return true;
}

const Row convolution_rows[] = {
    {"random shapes", EACH_VARIANT, make, 324, 55},
    {"digest", DIGESTED, make, 54},
    {"convolution", TIMED, make, 3, .shapes = (const Shape[]){{4, 4096, 2048}, {0}}},
    {NULL}};
