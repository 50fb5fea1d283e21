// One pass of the short convolution. A lane slides a window of eight channels along its piece of a sequence.
#include "arch/ptx.cuh"
#include "common/eights.cuh"
#include "short_conv/args.h"

// A whole kernel has a 16-bit SGB_TYPE, every tap, and aligned runs of eight channels. The other takes
// anything.
constexpr bool WHOLE = SGB_TYPE != SGB_TYPE_F32;
constexpr Layout LAYOUT = WHOLE ? WHOLE_RUN : ANY_RUN;
constexpr int TURNS = WHOLE ? SGB_TAPS : 1; // after which the window is in the same registers again

template <class Body>
SGB_INLINE void for_eight(Body body) {
#pragma unroll
    for (int i = 0; i < 8; i++)
        body(i);
}

struct Lane {
    using Run = Eight<WHOLE ? 4 : 8>;

    const SgbShortConvArgs &args;
    SgbPatch patch;
    int channel, count;
    int type = WHOLE ? SGB_TYPE : args.x.type, size = sgb_type_size(type);
    Floats weights[SGB_TAPS] = {}, bias = {}, window[SGB_TAPS] = {};

    SGB_METHOD bool has(int tap) const { return WHOLE || tap >= SGB_TAPS - args.taps; }

    SGB_METHOD void load_filters() {
        const int own = args.parameter_type, bytes = sgb_type_size(own);
        const uint64_t first = args.weight + (int64_t)channel * args.taps * bytes;
        if (args.bias)
            load_eight<LAYOUT>(own, args.bias + (int64_t)channel * bytes, bytes, count, bias);
#pragma unroll
        for (int n = 0; n < SGB_TAPS; n++) {
            Floats run;
            if (has(0)) {
                load_eight<LAYOUT>(own, first + 8 * n * bytes, bytes, SGB_TAPS * count - 8 * n, run);
                for_eight([&](int i) { weights[i % SGB_TAPS][2 * n + i / SGB_TAPS] = run[i]; });
            } else if (has(n)) {
                load_eight(own, first + (n - SGB_TAPS + args.taps) * bytes, args.taps * bytes, count,
                           weights[n]);
            }
        }
    }

    SGB_METHOD Run load(uint64_t from) const {
        Run run;
        run.load<LAYOUT>(type, from, size, from ? count : 0);
        return run;
    }

    SGB_METHOD Run input(int token) const {
        return load(token < patch.span.length ? sgb_conv_input(&args, patch.span, token, channel) : 0);
    }

    SGB_METHOD void store(int token, const Floats &values) const {
        if (count > 0)
            store_eight<LAYOUT>(type, sgb_address(&args.out, 0, patch.span.start + token, channel), size,
                                count, values);
    }

    SGB_METHOD void slide(const Run &next) {
#pragma unroll
        for (int tap = 1; tap < SGB_TAPS; tap++)
            for_eight([&](int i) { window[tap - 1][i] = window[tap][i]; });
        next.widen(type, window[SGB_TAPS - 1]);
    }

    SGB_METHOD void start() {
        Run before[SGB_TAPS - 1];
#pragma unroll
        for (int tap = 1; tap < SGB_TAPS; tap++)
            before[tap - 1] = input(patch.first - SGB_TAPS + tap);
        load_filters();
#pragma unroll
        for (const Run &each : before)
            slide(each);
    }

    // Gives the factor that has made a head's length 1.
    SGB_METHOD float convolve(Floats &sums, Floats &y) const {
        for_eight([&](int i) { sums[i] = bias[i]; });
#pragma unroll
        for (int tap = 0; tap < SGB_TAPS; tap++)
            if (has(tap))
                for_eight([&](int i) { sums[i] = fmaf(weights[tap][i], window[tap][i], sums[i]); });
        for_eight([&](int i) { y[i] = sums[i]; });
        if (args.silu)
            for_eight([&](int i) { y[i] *= sgb_sigmoid(y[i]); });
        if (!patch.is_head)
            return 1.0F;
        const float inverse = sgb_inverse_length(&args, sgb_team_sum(sgb_chained(0.0F, y, y), args.lanes));
        for_eight([&](int i) { y[i] = (WHOLE ? 0 : i) < count ? y[i] * inverse : 0.0F; });
        return inverse;
    }

    // Slides the window over the first view up to `end`, and calls body(token, its values in the last view).
    template <int COUNT, class Body>
    SGB_METHOD void for_each_token(const SgbView *const (&views)[COUNT], int end, Body body) {
        Run ahead[TURNS][COUNT];
        const auto fetch = [&](int turn, int token) {
#pragma unroll
            for (int n = 0; n < COUNT; n++)
                ahead[turn][n].template load<LAYOUT>(
                    type, sgb_address(views[n], 0, patch.span.start + token, 0) + channel * size, size,
                    token < end && token < patch.span.length ? count : 0);
        };
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
            fetch(turn, patch.first + turn);
        start();
#pragma unroll 1
        for (int first = patch.first;; first += TURNS)
#pragma unroll
            for (int turn = 0; turn < TURNS; turn++) {
                if (first + turn >= end)
                    return;
                Floats last;
                slide(ahead[turn][0]);
                ahead[turn][COUNT - 1].widen(type, last);
                fetch(turn, first + turn + TURNS);
                body(first + turn, last);
            }
    }

    SGB_METHOD void forward() {
        for_each_token({&args.x}, patch.end, [&](int token, Floats &y) {
            Floats sums;
            convolve(sums, y);
            store(token, y);
        });
#pragma unroll 1
        for (int token = sgb_first_kept(&args, &patch); token < patch.span.length; token++) {
            input(token).widen(type, window[0]);
            store_eight(type, sgb_kept_input(&args, patch.span, token, channel), size, count, window[0]);
        }
    }

    // It goes on past its piece, since an input's gradient needs those of the next sums.
    SGB_METHOD void backward(Floats (&shares)[SGB_TAPS + 1]) {
        Floats chains[SGB_TAPS] = {}; // the gradients of the window's inputs
        for_each_token({&args.x, &args.dout}, patch.end + SGB_TAPS - 1, [&](int token, Floats &grad) {
            Floats sums, y;
#pragma unroll
            for (int tap = 0; tap < SGB_TAPS; tap++)
                for_eight([&](int i) {
                    chains[tap][i] = tap + 1 < SGB_TAPS ? chains[(tap + 1) % SGB_TAPS][i] : 0.0F;
                });
            if (token < patch.span.length) {
                const float inverse = convolve(sums, y);
                if (patch.is_head) {
                    const float along = sgb_team_sum(sgb_chained(0.0F, grad, y), args.lanes);
                    for_eight([&](int i) { grad[i] = sgb_unit_gradient(grad[i], y[i], along, inverse); });
                }
                if (args.silu)
                    for_eight([&](int i) { grad[i] *= sgb_silu_slope(sums[i]); });
#pragma unroll
                for (int tap = 0; tap < SGB_TAPS; tap++)
                    if (has(tap))
                        for_eight(
                            [&](int i) { chains[tap][i] = fmaf(weights[tap][i], grad[i], chains[tap][i]); });
            }
            if (token < patch.end)
#pragma unroll
                for (int tap = 0; tap <= SGB_TAPS; tap++)
                    for_eight([&](int i) {
                        shares[tap][i] =
                            fmaf(grad[i], tap < SGB_TAPS ? window[tap % SGB_TAPS][i] : 1.0F, shares[tap][i]);
                    });
            if (token - (SGB_TAPS - 1) >= patch.first)
                store(token - (SGB_TAPS - 1), chains[0]);
        });
    }
};

// A step would otherwise wait for memory twice. What the last kernel still writes can only spoil the hint.
SGB_INLINE void request_step(const SgbShortConvArgs &args, int sequence, int channel) {
    const SgbSequencesArgs &s = args.sequences;
    const int slot = s.slots ? (int)global_at<volatile int32_t>(s.slots + 4 * sequence) : sequence;
    request_line(args.weight + channel * args.taps * sgb_type_size(args.parameter_type));
#pragma unroll
    for (int row = 0; row < SGB_TAPS - 1; row++)
        if (row < args.taps - 1 && slot >= 0 && slot < s.slot_count)
            request_line(s.states + slot * s.slot_stride + (row * args.channels + channel) * args.x.column);
}

extern "C" __global__ void __launch_bounds__(SGB_CONV_THREADS, 1)
    SGB_KERNEL(const __grid_constant__ SgbShortConvArgs args) {
    const uint32_t thread = blockIdx.x * SGB_CONV_THREADS + threadIdx.x, team = thread / args.lanes;
    const int piece = (int)(team / args.bands), left = 8 * (int)(thread % args.lanes);
    if (const SgbSequencesArgs &s = args.sequences;
        !SGB_BACKWARD && s.states && s.tokens == s.count && piece < s.count)
        request_step(args, piece, sgb_min(8 * (int)(thread % (args.bands * args.lanes)), args.channels - 1));
    pdl_wait();
    if (piece < args.pieces) {
        const SgbPatch patch = sgb_patch(&args, piece, (int)(team % args.bands));
        Lane lane = {args, patch, patch.channel + left, patch.width - left};
        if constexpr (SGB_BACKWARD) {
            Floats shares[SGB_TAPS + 1] = {};
            if (patch.first < patch.end)
                lane.backward(shares);
#pragma unroll
            for (int tap = 0; tap <= SGB_TAPS; tap++)
                if (lane.has(tap))
                    store_eight(SGB_TYPE_F32,
                                sgb_conv_share(&args, piece, tap - SGB_TAPS + args.taps, lane.channel), 4,
                                lane.count, shares[tap]);
        } else if (patch.first < patch.end) {
            lane.forward();
        }
    }
    if (blockIdx.x == 0)
        sgb_assert_spans(&args.sequences, (int)threadIdx.x, SGB_CONV_THREADS, "short_conv");
}
