// The cases of the short convolution.
#include "cases/sequences.h"
#include "harness/table.h"

enum { FORWARD, BACKWARD, CONTINUED, PASSES, SORTS = 3 * PASSES };

static void add_input(Case *c, const char *name, const uint64_t *field, int type, int64_t rows,
                      int64_t length, int64_t pitch, int offset, Values values) {
    void *first = case_input(c, name, field, span_bytes(rows, length, pitch, sgb_type_size(type)),
                             offset * sgb_type_size(type));
    if (rows * length > 1 << 20)
        fill_quickly(c, first, type, rows * pitch, (uint64_t)c->count);
    else
        fill_matrix(c, first, type, rows, length, pitch, values, (uint64_t)c->count);
}

static void draw_shape(SgbShortConv *s, uint64_t *random, bool aligned) {
    s->taps = random_one_in(random, 2) ? SGB_SHORT_CONV_MAX_TAPS : random_between(random, 1, 3);
    s->normalized_heads = random_between(random, 0, 3);
    s->head_dim = sgb_round_up(1 + random_size(random, 8) % 256, aligned ? 8 : 1);
    s->channels =
        s->normalized_heads * s->head_dim + sgb_round_up(1 + random_size(random, 9), aligned ? 8 : 1);
    s->ld = s->channels + random_between(random, 0, 2) * (aligned ? 8 : 1);
    s->silu = !random_one_in(random, 4);
    s->parameter_dtype = (int32_t)random_between(random, 0, 2);
}

// When it is timed, it is on M sequences of K tokens and N channels, half of which are in heads of 128.
static bool make(Case *c, Draw *draw) {
    const bool timed = draw->row->use == TIMED, backward = draw->index % PASSES == BACKWARD;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const bool aligned = timed || draw->index / SORTS % 2;
    SgbShortConv *s = case_start(c, backward ? "short_conv_backward" : "short_conv",
                                 &(SgbShortConv){.channels = draw->shape.n,
                                                 .ld = draw->shape.n,
                                                 .taps = SGB_SHORT_CONV_MAX_TAPS,
                                                 .normalized_heads = draw->shape.n / 256,
                                                 .head_dim = 128,
                                                 .epsilon = 1e-6F,
                                                 .silu = 1,
                                                 .dtype = (1 + draw->index / PASSES) % 3,
                                                 .parameter_dtype = SGB_BF16});
    if (!timed)
        draw_shape(s, random, aligned);
    const Values values = timed ? VALUES_ORDINARY : random_values(random);
    Lengths lengths = timed ? equal_lengths((int)draw->shape.m, (int)draw->shape.k)
                            : random_lengths(random, 5, random_one_in(random, 3) ? 2 : 32, 2);
    add_lengths(c, &s->sequences, &lengths);
    const int64_t tokens = s->sequences.tokens, size = sgb_type_size(s->dtype);
    add_input(c, "x", &s->x, s->dtype, tokens, s->channels, s->ld, !aligned, values);
    add_input(c, "weight", &s->weight, s->parameter_dtype, s->channels, s->taps, s->taps, !aligned, values);
    if (!timed && random_one_in(random, 2))
        add_input(c, "bias", &s->bias, s->parameter_dtype, 1, s->channels, s->channels, !aligned, values);
    case_output(c, backward ? "dx" : "out", backward ? &s->dx : &s->out, tokens * s->channels * size, 0);
    if (backward) {
        add_input(c, "dout", &s->dout, s->dtype, tokens, s->channels, s->channels, !aligned, values);
        case_output(c, "shares", &s->shares,
                    4 * (tokens / SGB_SHORT_CONV_PIECE + lengths.count) * (s->taps + 1) * s->channels, 0);
    }
    if (draw->index % PASSES == CONTINUED) {
        for (int i = 0; i < lengths.count; i++)
            lengths.lengths[i] = (int32_t)random_between(random, 0, 6);
        void *states = add_states(c, &s->sequences, sgb_max(s->taps - 1, 1) * s->channels * size, &lengths,
                                  random_one_in(random, 2));
        fill_matrix(c, states, s->dtype, 1, s->sequences.slot_count * s->sequences.slot_stride / size, 0,
                    values, 0);
    }
    case_describe(
        c, "pass %d, %d tokens in %d sequences, %d taps, %d %s channels with %d heads of %d, values %d",
        draw->index % PASSES, (int)tokens, lengths.count, (int)s->taps, (int)s->channels, type_name(s->dtype),
        (int)s->normalized_heads, (int)s->head_dim, values);
    c->label = (Label){backward ? "short_conv_bwd" : "short_conv",
                       s->dtype,
                       SGB_TIER_SCALAR,
                       lengths.count,
                       lengths.lengths[0],
                       s->channels,
                       .bytes = case_bytes(c)};
    return true;
}

const Row short_conv_rows[] = {
    {"random shapes", EACH_VARIANT, make, 24 * SORTS, 53},
    {"digest", DIGESTED, make, 6 * SORTS},
    {"short_conv", TIMED, make, 2, .shapes = (const Shape[]){{1, 8192, 8192}, {0}}},
    {NULL}};
