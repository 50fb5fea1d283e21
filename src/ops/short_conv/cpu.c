// A task is one patch, whose channels are the lanes of its loops.
#include "ops/short_conv/cpu.h"

#include "base/error.h"
#include "cpu/runs.h"
#include "runtime/sequences.h"
#include "short_conv/args.h"

typedef float Band[SGB_CPU_RUN];

// Inputs and their gradients go round rings, by their tokens.
typedef struct {
    const SgbShortConvArgs *args;
    SgbPatch patch;
    SGB_CPU_ALIGNED Band weights[SGB_TAPS], bias, inputs[SGB_TAPS], sums, y;
} Window;

static int ring_place(int token) {
    return (token + SGB_TAPS) % SGB_TAPS;
}

static inline void load_band(const Window *w, int type, uint64_t from, int step, float *band) {
    if (from)
        sgb_load_run(type, from, (int64_t)step * sgb_type_size(type), w->patch.width, band);
    else
        sgb_fill_run(0.0F, w->patch.width, band);
}

static inline void load_input(Window *w, int token) {
    load_band(w, w->args->x.type, sgb_conv_input(w->args, w->patch.span, token, w->patch.channel), 1,
              w->inputs[ring_place(token)]);
}

static inline void store_band(const Window *w, int token, const float *band) {
    const SgbView *out = &w->args->out;
    sgb_store_run(out->type, sgb_address(out, 0, w->patch.span.start + token, w->patch.channel), out->column,
                  w->patch.width, band);
}

static inline void start(Window *w) {
    const SgbShortConvArgs *args = w->args;
    const int type = args->parameter_type;
    const uint64_t size = (uint64_t)sgb_type_size(type), channel = (uint64_t)w->patch.channel;
    load_band(w, type, args->bias ? args->bias + channel * size : 0, 1, w->bias);
    for (int tap = 0; tap < args->taps; tap++)
        load_band(w, type, args->weight + (channel * (uint64_t)args->taps + (uint64_t)tap) * size, args->taps,
                  w->weights[tap]);
    for (int token = w->patch.first - args->taps + 1; token < w->patch.first; token++)
        load_input(w, token);
}

static inline float dot(const Window *w, const float *x, const float *y) {
    SgbLaneSum sum = {0};
    sgb_add_to_lanes(&sum, x, y, w->patch.width);
    return sgb_lane_total(sum);
}

// Gives the factor that has made a head's length 1.
static inline float convolve(Window *w, int token) {
    const int width = w->patch.width, taps = w->args->taps;
    load_input(w, token);
    memcpy(w->sums, w->bias, sizeof w->sums);
    for (int tap = 0; tap < taps; tap++)
        for (int i = 0; i < width; i++)
            w->sums[i] =
                fmaf(w->weights[tap][i], w->inputs[ring_place(token - taps + 1 + tap)][i], w->sums[i]);
    memcpy(w->y, w->sums, sizeof w->y);
    for (int i = 0; w->args->silu && i < width; i++)
        w->y[i] *= sgb_sigmoid(w->y[i]);
    const float inverse = w->patch.is_head ? sgb_inverse_length(w->args, dot(w, w->y, w->y)) : 1.0F;
    for (int i = 0; i < width; i++)
        w->y[i] *= inverse;
    return inverse;
}

static inline void forward(Window *w) {
    const SgbShortConvArgs *args = w->args;
    const SgbPatch *p = &w->patch;
    for (int token = p->first; token < p->end; token++) {
        convolve(w, token);
        store_band(w, token, w->y);
    }
    for (int token = sgb_first_kept(args, p); token < p->span.length; token++) {
        load_input(w, token);
        sgb_store_run(args->x.type, sgb_kept_input(args, p->span, token, p->channel), args->x.column,
                      p->width, w->inputs[ring_place(token)]);
    }
}

static inline void differentiate_sums(Window *w, int token, float *grad) {
    const SgbView *dout = &w->args->dout;
    const float inverse = convolve(w, token);
    load_band(w, dout->type, sgb_address(dout, 0, w->patch.span.start + token, w->patch.channel), 1, grad);
    const float along = w->patch.is_head ? dot(w, grad, w->y) : 0.0F;
    for (int i = 0; w->patch.is_head && i < w->patch.width; i++)
        grad[i] = sgb_unit_gradient(grad[i], w->y[i], along, inverse);
    for (int i = 0; w->args->silu && i < w->patch.width; i++)
        grad[i] *= sgb_silu_slope(w->sums[i]);
}

static inline void backward(Window *w, Band shares[SGB_TAPS + 1]) {
    const SgbPatch *p = &w->patch;
    const int taps = w->args->taps, width = p->width;
    SGB_CPU_ALIGNED Band chains[SGB_TAPS] = {{0}}, grad = {0};
    for (int token = p->first; token < p->end + taps - 1; token++) {
        const int oldest = token - taps + 1;
        sgb_fill_run(0.0F, width, chains[ring_place(token)]);
        if (token < p->span.length)
            differentiate_sums(w, token, grad);
        for (int tap = 0; token < p->span.length && tap < taps; tap++)
            for (int i = 0; i < width; i++)
                chains[ring_place(oldest + tap)][i] =
                    fmaf(w->weights[tap][i], grad[i], chains[ring_place(oldest + tap)][i]);
        for (int tap = 0; token < p->end && tap <= taps; tap++)
            for (int i = 0; i < width; i++)
                shares[tap][i] =
                    fmaf(grad[i], tap < taps ? w->inputs[ring_place(oldest + tap)][i] : 1.0F, shares[tap][i]);
        if (oldest >= p->first)
            store_band(w, oldest, chains[ring_place(oldest)]);
    }
}

static void run_patch(const void *problem, int64_t task) {
    const SgbShortConvArgs *args = problem;
    const int piece = (int)(task / args->bands);
    Window w = {args, sgb_patch(args, piece, (int)(task % args->bands))};
    SGB_CPU_ALIGNED Band shares[SGB_TAPS + 1] = {{0}};
    if (w.patch.first < w.patch.end) {
        start(&w);
        if (args->dout.base)
            backward(&w, shares);
        else
            forward(&w);
    }
    for (int tap = 0; args->dout.base && tap <= args->taps; tap++)
        sgb_store_run(SGB_TYPE_F32, sgb_conv_share(args, piece, tap, w.patch.channel), 4, w.patch.width,
                      shares[tap]);
}

SGB_FUSED_TASK(run_patch)

int32_t sgb_cpu_short_conv(const SgbCpu *cpu, const void *problem) {
    const SgbShortConvArgs *args = problem;
    SGB_TRY(sgb_check_spans(&args->sequences));
    sgb_cpu_for(cpu, (int64_t)args->pieces * args->bands,
                (2 + args->sequences.tokens / args->pieces) * 32LL * args->lanes, run_patch_for(cpu), args);
    return SGB_OK;
}
