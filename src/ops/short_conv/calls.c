// The short convolution: the entry points and the launch.
#include "sgemm_bi/short_conv.h"

#include <stdio.h>

#include "ops/short_conv/cpu.h"
#include "runtime/operation.h"
#include "runtime/sequences.h"
#include "short_conv/args.h"

_Static_assert(SGB_SHORT_CONV_MAX_TAPS == SGB_TAPS, "kernels and callers agree");

enum { MOST_CHANNELS = 1 << 24 };

static int32_t check_settings(SgbShortConv *c) {
    SGB_TRY(sgb_check_dtype("dtype", c->dtype));
    SGB_TRY(sgb_check_dtype("parameter_dtype", c->parameter_dtype));
    SGB_TRY(sgb_check_range("channels", c->channels, 1, MOST_CHANNELS));
    SGB_TRY(sgb_check_range("taps", c->taps, 1, SGB_TAPS));
    SGB_TRY(sgb_check_range("silu", c->silu, 0, 1));
    SGB_TRY(sgb_check_range("head_dim", c->head_dim, c->normalized_heads != 0, SGB_SHORT_CONV_MAX_HEAD_DIM));
    SGB_TRY(
        sgb_check_range("normalized_heads", c->normalized_heads, 0, c->channels / sgb_max(c->head_dim, 1)));
    return sgb_check_pitch("ld", &c->ld, c->channels);
}

static int32_t check(SgbShortConv c, bool backward, SgbShortConvArgs *args, SgbOutline *outline) {
    SGB_TRY(check_settings(&c));
    const int size = sgb_type_size(c.dtype), parameter_size = sgb_type_size(c.parameter_dtype);
    const int lanes = sgb_lanes_for(c.normalized_heads ? c.head_dim : c.channels);
    const int64_t tokens = c.sequences.tokens, plain = c.channels - c.normalized_heads * c.head_dim;
    *args = (SgbShortConvArgs){{0},
                               sgb_row_major(c.x, c.dtype, tokens > 1 ? c.ld : 0),
                               sgb_row_major(backward ? c.dx : c.out, c.dtype, c.channels),
                               sgb_row_major(backward ? c.dout : 0, c.dtype, c.channels),
                               c.weight,
                               c.bias,
                               c.shares,
                               (int32_t)c.channels,
                               (int32_t)c.taps,
                               (int32_t)c.normalized_heads,
                               (int32_t)c.head_dim,
                               c.silu,
                               c.parameter_dtype,
                               c.epsilon,
                               backward || tokens > 2048 ? SGB_SHORT_CONV_PIECE : 8,
                               .lanes = lanes,
                               .bands = (int32_t)(c.normalized_heads + sgb_ceil_div(plain, 8 * lanes))};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    SGB_TRY(sgb_check_sequences(c.sequences, sgb_round_up((c.taps - 1) * c.channels * size, 16), backward,
                                &args->sequences, outline));
    args->pieces = (int32_t)(backward ? tokens / args->piece + c.sequences.batch
                                      : sgb_count_pieces(&args->sequences, args->piece, 1));
    if (backward && c.sequences.batch && !tokens)
        return sgb_fail(SGB_ERR_INVALID_ARG, "%s", "a backward pass over sequences needs a token");
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("x", c.x, size, tokens, c.channels, c.ld)));
    SGB_TRY(sgb_reads(outline,
                      sgb_matrix_region("weight", c.weight, parameter_size, c.channels, c.taps, c.taps)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("bias", c.bias, parameter_size, c.channels)));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region(backward ? "dx" : "out", args->out.base, size, tokens,
                                                  c.channels, c.channels)));
    if (!backward)
        return SGB_OK;
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("dout", c.dout, size, tokens, c.channels, c.channels)));
    return sgb_writes(outline, sgb_matrix_region("shares", c.shares, 4, args->pieces * (c.taps + 1),
                                                 c.channels, c.channels));
}

static int32_t check_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(*(const SgbShortConv *)descriptor, false, problem, outline);
}

static int32_t check_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(*(const SgbShortConv *)descriptor, true, problem, outline);
}

static int64_t count_threads(const SgbShortConvArgs *args) {
    return (int64_t)args->pieces * args->bands * args->lanes;
}

static int32_t choose(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbShortConvArgs *args = problem;
    (void)choice;
    return count_threads(args) > SGB_MAX_UNITS ? sgb_uncovered(&planner->force, "%d tokens of %d channels",
                                                               args->sequences.tokens, args->channels)
                                               : SGB_OK;
}

static bool is_whole(const SgbShortConvArgs *args) {
    const uint64_t addresses =
        args->x.base | (uint64_t)args->x.row | args->out.base | args->dout.base | args->weight | args->bias;
    return addresses % 16 == 0 && (args->channels | (args->heads ? args->head_dim : 0)) % 8 == 0 &&
           args->taps == SGB_TAPS;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbShortConvArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, 2 * (is_whole(args) ? args->x.type : 0) + (args->dout.base != 0), args,
                   sizeof *args);
    step.block[0] = SGB_CONV_THREADS;
    step.grid[0] = (uint32_t)sgb_ceil_div(count_threads(args), SGB_CONV_THREADS);
    sgb_emit(sink, SGB_FAMILY_SHORT_CONV, &step);
}

static int count_slots(void) {
    return 6;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const TYPES[] = {"", "_bf16", "_f16"};
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_SHORT_CONV, slot, "", "short_conv/short_conv.cu");
    snprintf(spec->info.name, sizeof spec->info.name, "short_conv%s%s", slot % 2 ? "_backward" : "",
             TYPES[slot / 2]);
    spec->info.threads = SGB_CONV_THREADS;
    sgb_define(spec, "PLAIN_POINTERS", 1);
    sgb_define(spec, "TYPE", slot / 2);
    sgb_define(spec, "BACKWARD", slot % 2);
    return true;
}

SGB_DESCRIPTOR(SgbShortConv, force, offsetof(SgbShortConv, force), .out = 1, .x = 1, .weight = 1, .bias = 1,
               .dout = 1, .dx = 1, .shares = 1, SGB_SEQUENCES_ADDRESSES);
SGB_OPERATION(short_conv, SgbShortConv, SgbShortConvArgs, SGB_FAMILY_SHORT_CONV, check_forward,
              sgb_cpu_short_conv, choose, emit);
SGB_OPERATION(short_conv_backward, SgbShortConv, SgbShortConvArgs, SGB_FAMILY_SHORT_CONV, check_backward,
              sgb_cpu_short_conv, choose, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_short_conv_op = {
    "short_conv", SGB_FAMILY_SHORT_CONV, &kernels,
    (const SgbOperation *const[]){&short_conv_operation, &short_conv_backward_operation, NULL}};
