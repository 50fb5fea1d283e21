// Checksums: the entry points, the CPU's loop and the launch.
#include "sgemm_bi/checksum.h"

#include <stdatomic.h>

#include "checksum/args.h"
#include "runtime/operation.h"

_Static_assert(SGB_MOST_CHECKED == SGB_CHECKSUM_ARRAYS, "the header's layout");

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    static const char *const NAMES[SGB_MOST_CHECKED] = {"words[0]", "words[1]", "words[2]",  "words[3]",
                                                        "words[4]", "words[5]", "words[6]",  "words[7]",
                                                        "words[8]", "words[9]", "words[10]", "words[11]"};
    const SgbChecksum *c = descriptor;
    SgbChecksumArgs *args = problem;
    if (c->arrays < 0 || c->arrays > SGB_MOST_CHECKED)
        return sgb_fail(SGB_ERR_INVALID_ARG, "arrays is %" PRId64 ", not 0 to %d", c->arrays,
                        SGB_MOST_CHECKED);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    outline->guarantee.accumulator_dtype = SGB_I64;
    *args = (SgbChecksumArgs){.sums = c->sums};
    for (int i = 0; i < c->arrays; i++) {
        SGB_TRY(sgb_check_not_negative("one of counts", c->counts[i]));
        SGB_TRY(sgb_check_not_negative("one of firsts", c->firsts[i]));
        if (c->counts[i] / SGB_CHECKED_PIECE >= SGB_MAX_UNITS - args->pieces)
            return sgb_fail(SGB_ERR_INVALID_ARG, "counts[%d] is %" PRId64 ", which is too many for one call",
                            i, c->counts[i]);
        args->pieces += sgb_ceil_div(c->counts[i], SGB_CHECKED_PIECE);
        args->arrays[i] = (SgbChecked){c->words[i], (uint64_t)c->firsts[i], c->counts[i], args->pieces};
        SGB_TRY(sgb_reads(outline, sgb_matrix_region(NAMES[i], c->words[i], 4, 1, c->counts[i], 0)));
    }
    return sgb_writes(outline, sgb_matrix_region("sums", c->sums, 8, 1, args->pieces ? c->arrays : 0, 0));
}

static void add_piece(const void *problem, int64_t index) {
    const SgbCheckedPiece piece = sgb_checked_piece(problem, index);
    const uint32_t *words = sgb_pointer(piece.words);
    uint64_t sum = 0;
    for (int i = 0; i < piece.count; i++)
        sum += sgb_checksum_term(piece.first + (uint64_t)i, words[i]);
    atomic_fetch_add((_Atomic uint64_t *)sgb_pointer(piece.sum), sum);
}

SGB_FUSED_TASK(add_piece)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbChecksumArgs *args = problem;
    sgb_cpu_for(cpu, args->pieces, 8L * SGB_CHECKED_PIECE, add_piece_for(cpu), args);
    return SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbChecksumArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, 0, args, sizeof *args);
    step.block[0] = SGB_SUPPORT_THREADS;
    step.shared_bytes = 8 * SGB_SUPPORT_THREADS / 32;
    step.grid[0] = (uint32_t)args->pieces;
    sgb_emit(sink, SGB_FAMILY_CHECKSUM, &step);
}

static int count_slots(void) {
    return 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_CHECKSUM, slot, "checksum", "checksum/checksum.cu");
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

SGB_DESCRIPTOR(SgbChecksum, force, offsetof(SgbChecksum, force), .sums = 1,
               .words = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1});
SGB_OPERATION(checksum, SgbChecksum, SgbChecksumArgs, SGB_FAMILY_CHECKSUM, check, on_cpu, NULL, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_checksum_op = {"checksum", SGB_FAMILY_CHECKSUM, &kernels,
                               (const SgbOperation *const[]){&checksum_operation, NULL}};
