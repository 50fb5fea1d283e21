// A row's entropy: the entry points, the CPU's loop and the launch.
#include "sgemm_bi/entropy.h"

#include "cpu/runs.h"
#include "entropy/args.h"
#include "runtime/operation.h"

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbEntropy *e = descriptor;
    SGB_TRY(sgb_check_dtype("dtype", e->dtype));
    SGB_TRY(sgb_check_not_negative("rows", e->rows));
    if (e->vocabulary < 1 || e->vocabulary > SGB_MAX_VOCABULARY)
        return sgb_fail(SGB_ERR_INVALID_ARG, "vocabulary is %" PRId64 ", not 1 to %d", e->vocabulary,
                        SGB_MAX_VOCABULARY);
    if (!(e->temperature > 0 && e->temperature < SGB_INFINITY))
        return sgb_fail(SGB_ERR_INVALID_ARG, "temperature is %g, not a finite number above 0",
                        e->temperature);
    if (e->rows > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED, "%" PRId64 " rows are more than one call covers", e->rows);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *(SgbEntropyArgs *)problem =
        (SgbEntropyArgs){e->out,           e->likeliest,           e->logits, e->statistics,
                         (int32_t)e->rows, (int32_t)e->vocabulary, e->dtype,  e->temperature};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("logits", e->logits, sgb_type_size(e->dtype), e->rows,
                                                 e->vocabulary, e->vocabulary)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("statistics", e->statistics, 4, e->rows, 2, 2)));
    SGB_TRY(sgb_writes(outline, sgb_matrix_region("likeliest", e->likeliest, 8, e->rows, 1, 1)));
    return sgb_writes(outline,
                      sgb_matrix_region("out", e->out, 4, e->rows, SGB_ENTROPY_SUMS, SGB_ENTROPY_SUMS));
}

static void sum_row(const void *problem, int64_t row) {
    const SgbEntropyArgs *args = problem;
    const SgbRowScale scale = sgb_row_scale(args, row);
    const int size = sgb_type_size(args->type);
    SGB_CPU_ALIGNED float x[SGB_ENTROPY_CHAINS], chains[SGB_ENTROPY_SUMS][SGB_ENTROPY_CHAINS] = {{0}};
    uint32_t likeliest = UINT32_MAX;
    for (int first = 0; first < args->vocabulary; first += SGB_ENTROPY_CHAINS) {
        const int count = sgb_min(args->vocabulary - first, SGB_ENTROPY_CHAINS);
        sgb_load_run(args->type, args->logits + (uint64_t)((row * args->vocabulary + first) * size), size,
                     count, x);
        for (int i = 0; i < count; i++) {
            const float value = x[i] / args->temperature;
            const uint32_t column = value == scale.centre ? (uint32_t)(first + i) : UINT32_MAX;
            sgb_add_to_entropy(scale, value, &chains[0][i], &chains[1][i], &chains[2][i]);
            likeliest = column < likeliest ? column : likeliest;
        }
    }
    for (int sum = 0; sum < SGB_ENTROPY_SUMS; sum++)
        for (int half = SGB_ENTROPY_CHAINS / 2; half; half /= 2)
            for (int i = 0; i < half; i++)
                chains[sum][i] += chains[sum][i + half];
    sgb_store_entropy(args, row, chains[0][0], chains[1][0], chains[2][0], likeliest);
}

SGB_FUSED_TASK(sum_row)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbEntropyArgs *args = problem;
    sgb_cpu_for(cpu, args->rows, 16L * args->vocabulary, sum_row_for(cpu), args);
    return SGB_OK;
}

static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbEntropyArgs *args = problem;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, 0, args, sizeof *args);
    step.block[0] = SGB_ENTROPY_CHAINS / 8;
    step.shared_bytes = 4 * (SGB_ENTROPY_SUMS * SGB_ENTROPY_CHAINS + step.block[0] / 32);
    step.grid[0] = (uint32_t)args->rows;
    sgb_emit(sink, SGB_FAMILY_ENTROPY, &step);
}

static int count_slots(void) {
    return 1;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_ENTROPY, slot, "entropy", "entropy/entropy.cu");
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

SGB_DESCRIPTOR(SgbEntropy, force, offsetof(SgbEntropy, force), .out = 1, .likeliest = 1, .logits = 1,
               .statistics = 1);
SGB_OPERATION(entropy, SgbEntropy, SgbEntropyArgs, SGB_FAMILY_ENTROPY, check, on_cpu, NULL, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_entropy_op = {"entropy", SGB_FAMILY_ENTROPY, &kernels,
                              (const SgbOperation *const[]){&entropy_operation, NULL}};
