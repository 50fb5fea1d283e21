// Sums of gradients: the entry points, the CPU's loops and the launches.
#include "sgemm_bi/accumulate.h"

#include <stdatomic.h>

#include "accumulate/args.h"
#include "cpu/runs.h"
#include "runtime/operation.h"

_Static_assert(SGB_MOST_SUMMED == SGB_ACCUMULATE_TENSORS && sizeof(SgbBound) == 16, "the header's layout");

enum { ADD, FINISH, BOUNDS, SLOTS };

static int32_t check_resolution(float resolution) {
    if (!(resolution >= 0x1p-126F && resolution <= 0x1p64F) || sgb_to_bits(resolution) & 0x7FFFFF)
        return sgb_fail(SGB_ERR_INVALID_ARG, "resolution is %g, not a power of two from 2^-126 to 2^64",
                        resolution);
    return SGB_OK;
}

static int32_t check(const SgbAccumulate *a, bool finishes, SgbAccumulateArgs *args, SgbOutline *outline) {
    static const char *const NAMES[SGB_MOST_SUMMED] = {"grads[0]", "grads[1]", "grads[2]",  "grads[3]",
                                                       "grads[4]", "grads[5]", "grads[6]",  "grads[7]",
                                                       "grads[8]", "grads[9]", "grads[10]", "grads[11]"};
    SGB_TRY(sgb_check_choice("tensors", a->tensors, 0, SGB_MOST_SUMMED, "from 0 to SGB_ACCUMULATE_TENSORS"));
    SGB_TRY(check_resolution(a->resolution));
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    outline->guarantee.accumulator_dtype = SGB_I64;
    *args = (SgbAccumulateArgs){.bounds = a->bounds,
                                .count = a->tensors,
                                .finishes = finishes,
                                .resolution = a->resolution,
                                .scale = 1 / a->resolution};
    int64_t total = 0, pieces = 0;
    for (int i = 0; i < a->tensors; total += a->counts[i++]) {
        SGB_TRY(sgb_check_dtype("one of dtypes", a->dtypes[i]));
        SGB_TRY(sgb_check_not_negative("one of counts", a->counts[i]));
        if (a->counts[i] / SGB_SUMMED_PIECE >= SGB_MAX_UNITS - pieces)
            return sgb_fail(SGB_ERR_INVALID_ARG, "counts[%d] is %" PRId64 ", which is too many for one call",
                            i, a->counts[i]);
        pieces += a->grads[i] || finishes ? sgb_ceil_div(a->counts[i], SGB_SUMMED_PIECE) : 0;
        args->tensors[i] = (SgbSummed){a->grads[i], a->sums + 8 * (uint64_t)total, a->counts[i], a->dtypes[i],
                                       (int32_t)pieces};
        SGB_TRY((finishes ? sgb_writes : sgb_reads)(
            outline, sgb_optional_vector(NAMES[i], a->grads[i], sgb_type_size(a->dtypes[i]), a->counts[i])));
    }
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("sums", a->sums, 8, 1, total, 0)));
    return sgb_writes(outline, sgb_matrix_region("bounds", a->bounds, 8, a->tensors, 2, 2));
}

static int32_t check_add(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(descriptor, false, problem, outline);
}

static int32_t check_finish(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(descriptor, true, problem, outline);
}

static int pieces_of(const SgbAccumulateArgs *args) {
    return args->tensors[args->count - 1].end;
}

static void add_piece(const void *problem, int64_t index) {
    const SgbAccumulateArgs *args = problem;
    const SgbSummedPiece piece = sgb_summed_piece(args, (int)index);
    const float scale = args->scale;
    SGB_CPU_ALIGNED float copy[SGB_SUMMED_PIECE];
    const float *values = sgb_view_run(piece.type, piece.grad, sgb_type_size(piece.type), piece.count, copy);
    uint32_t peak = 0;
    for (int i = 0; i < piece.count; i++) {
        const uint32_t magnitude = sgb_magnitude_bits(values[i]);
        peak = magnitude > peak ? magnitude : peak;
        piece.sums[i] += sgb_to_fixed(values[i], scale);
    }
    _Atomic uint32_t *shared = (_Atomic uint32_t *)&piece.bound->peak;
    uint32_t seen = atomic_load(shared);
    while (seen < peak && !atomic_compare_exchange_weak(shared, &seen, peak))
        ;
}

static void finish_piece(const void *problem, int64_t index) {
    const SgbAccumulateArgs *args = problem;
    const SgbSummedPiece piece = sgb_summed_piece(args, (int)index);
    const bool overflowed = piece.bound->bound >= SGB_OVERFLOWED;
    for (int i = 0; i < piece.count; i++)
        sgb_finish_one(&piece, i, piece.sums[i], overflowed, args->resolution);
}

SGB_FUSED_TASK(add_piece)
SGB_FUSED_TASK(finish_piece)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbAccumulateArgs *args = problem;
    sgb_cpu_for(cpu, pieces_of(args), 4L * SGB_SUMMED_PIECE,
                args->finishes ? finish_piece_for(cpu) : add_piece_for(cpu), args);
    for (int i = 0; i < args->count; i++)
        sgb_settle_bound(args, i);
    return SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbAccumulateArgs *args = problem;
    SgbStep step;
    (void)choice;
    if (pieces_of(args)) {
        sgb_start_step(&step, args->finishes ? FINISH : ADD, args, sizeof *args);
        step.block[0] = SGB_SUPPORT_THREADS;
        step.shared_bytes = 4 * SGB_SUPPORT_THREADS / 32;
        step.grid[0] = (uint32_t)pieces_of(args);
        sgb_emit(sink, SGB_FAMILY_ACCUMULATE, &step);
    }
    sgb_start_step(&step, BOUNDS, args, sizeof *args);
    step.block[0] = (uint32_t)args->count;
    sgb_emit(sink, SGB_FAMILY_ACCUMULATE, &step);
}

static int count_slots(void) {
    return SLOTS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    static const char *const NAMES[SLOTS] = {"accumulate", "accumulate_finish", "accumulate_bounds"};
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_ACCUMULATE, slot, NAMES[slot],
                   slot == BOUNDS ? "accumulate/bounds.cu" : "accumulate/pieces.cu");
    sgb_define(spec, "FINISHES", slot == FINISH);
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

SGB_DESCRIPTOR(SgbAccumulate, force, offsetof(SgbAccumulate, force), .sums = 1, .bounds = 1,
               .grads = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1});
SGB_OPERATION(accumulate, SgbAccumulate, SgbAccumulateArgs, SGB_FAMILY_ACCUMULATE, check_add, on_cpu, NULL,
              emit);
SGB_OPERATION(accumulate_finish, SgbAccumulate, SgbAccumulateArgs, SGB_FAMILY_ACCUMULATE, check_finish,
              on_cpu, NULL, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_accumulate_op = {
    "accumulate", SGB_FAMILY_ACCUMULATE, &kernels,
    (const SgbOperation *const[]){&accumulate_operation, &accumulate_finish_operation, NULL}};
