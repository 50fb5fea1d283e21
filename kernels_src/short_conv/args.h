// The arguments of the short convolution, and how its work is cut up. The host and the device both compile
// this file.
#ifndef SGB_KERNELS_SHORT_CONV_ARGS_H
#define SGB_KERNELS_SHORT_CONV_ARGS_H

#include "common/lane_sums.h"
#include "common/sequences.h"
#include "common/views.h"
#include "elementwise/table.h"

// A window always has SGB_TAPS inputs, and a shorter filter leaves out the oldest.
enum { SGB_TAPS = 4, SGB_CONV_THREADS = 128 };

// A `dout` makes it the backward pass, whose `out` is dx.
typedef struct {
    SgbSequencesArgs sequences;
    SgbView x, out, dout; // a row is a token's, and a column a channel's
    uint64_t weight, bias, shares;
    int32_t channels, taps, heads, head_dim, silu, parameter_type;
    float epsilon;
    int32_t piece, pieces; // tokens in a piece, and the numbers that pieces have. Some may be unused.
    int32_t lanes, bands;  // a band is a head, or else up to eight channels for each lane
} SgbShortConvArgs;

// A team takes one piece of a sequence in one band of channels.
typedef struct {
    SgbSpan span;
    int32_t first, end; // tokens, counted in the sequence
    int32_t channel, width, is_head;
} SgbPatch;

SGB_INLINE SgbPatch sgb_patch(const SgbShortConvArgs *args, int piece, int band) {
    const SgbSequencesArgs *s = &args->sequences;
    const int owner = sgb_owner_of_piece(s, piece, args->piece, 1),
              sequence = sgb_between(owner, 0, s->count - 1);
    const SgbSpan span = sgb_span(s, sequence);
    const int index = piece - sgb_first_piece(s, sequence, args->piece, 1), is_head = band < args->heads;
    const int first = index >= 0 && index <= span.length / args->piece ? index * args->piece : span.length;
    const int channel = is_head ? band * args->head_dim
                                : args->heads * args->head_dim + (band - args->heads) * 8 * args->lanes;
    const SgbPatch patch = {span,
                            first,
                            sgb_between(first + args->piece, 0, span.length),
                            channel,
                            is_head ? args->head_dim
                                    : sgb_between(args->channels - channel, 0, 8 * args->lanes),
                            is_head};
    return patch;
}

// The state is a ring, in which this is the row of a token.
SGB_INLINE uint64_t sgb_kept_input(const SgbShortConvArgs *args, SgbSpan span, int token, int channel) {
    const int64_t row = ((uint32_t)span.position + (uint32_t)token) % (uint32_t)(args->taps - 1);
    return span.state + (uint64_t)((row * args->channels + channel) * args->x.column);
}

// Of a token that may lie before the call's. It is 0 for zeros.
SGB_INLINE uint64_t sgb_conv_input(const SgbShortConvArgs *args, SgbSpan span, int token, int channel) {
    return token >= 0 ? sgb_address(&args->x, 0, span.start + token, channel)
           : -token < args->taps && span.position >= -token ? sgb_kept_input(args, span, token, channel)
                                                            : 0;
}

// The first piece of a sequence, which alone reads the state, then keeps the inputs from this one on.
SGB_INLINE int sgb_first_kept(const SgbShortConvArgs *args, const SgbPatch *patch) {
    const int length = patch->span.length;
    return patch->span.state && patch->first == 0 ? sgb_between(length - args->taps + 1, 0, length) : length;
}

SGB_INLINE uint64_t sgb_conv_share(const SgbShortConvArgs *args, int piece, int tap, int channel) {
    return args->shares +
           4 * (uint64_t)(((int64_t)piece * (args->taps + 1) + tap) * args->channels + channel);
}

SGB_INLINE float sgb_inverse_length(const SgbShortConvArgs *args, float squares) {
    return 1.0F / sqrtf(squares + args->epsilon);
}

// For y = a inverse, where `along` is the sum of grad y.
SGB_INLINE float sgb_unit_gradient(float grad, float y, float along, float inverse) {
    return fmaf(-y, along, grad) * inverse;
}

#endif
