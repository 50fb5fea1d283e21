// Quantises activations, on a GPU and on the CPU.
#include <stdlib.h>

#include "ops/fp8/fp8.h"
#include "ops/gated/gated.h"
#include "ops/quantized/cpu_runs.h"
#include "ops/rows/rows.h"

static int64_t code_bytes(const SgbActivations *a) {
    return (int64_t)a->rows * sgb_code_pitch(a->k);
}

int64_t sgb_activation_bytes(const SgbActivations *a) {
    return code_bytes(a) + 4LL * sgb_blocks_in(a->k) * a->rows;
}

void sgb_place_activations(SgbActivations *a, uint64_t address) {
    a->codes = address;
    a->scales = address + (uint64_t)code_bytes(a);
}

static int64_t warps_of_row(const SgbActivations *a) {
    return sgb_ceil_div(a->k, 2L * SGB_FP8_BLOCK);
}

int32_t sgb_choose_fp8_encode(SgbPlanner *planner, const void *problem, void *choice) {
    const SgbActivations *a = &((const SgbEncodingArgs *)problem)->to;
    (void)choice;
    return a->rows * warps_of_row(a) > SGB_MAX_UNITS
               ? sgb_uncovered(&planner->force, "%" PRId32 " rows of %" PRId32, a->rows, a->k)
               : SGB_OK;
}

void sgb_emit_fp8_encode(SgbSink *sink, const void *problem, const void *choice) {
    SgbEncodingArgs args = *(const SgbEncodingArgs *)problem;
    const int64_t warps = warps_of_row(&args.to);
    SgbStep step;
    (void)choice;
    args.warps = sgb_divisor(warps);
    sgb_start_step(&step, args.from.weight ? SGB_FP8_NORM_SLOT : SGB_FP8_ENCODE_SLOTS + 1 + args.activation,
                   &args, sizeof args);
    step.support = true;
    if (args.from.weight) {
        step.block[0] = SGB_FP8_NORM_THREADS;
        step.grid[0] = (uint32_t)args.to.rows;
        step.shared_bytes = (uint32_t)(SGB_RESIDENT_AT + 4 * warps * SGB_FP8_BLOCK +
                                       sgb_norm_weight_bytes(&args.from) + 8L * SGB_FP8_NORM_THREADS);
    } else {
        step.block[0] = SGB_SUPPORT_THREADS;
        step.grid[0] = (uint32_t)sgb_ceil_div(args.to.rows * warps, SGB_SUPPORT_THREADS / 32);
    }
    sgb_emit(sink, SGB_FAMILY_FP8, &step);
}

static void encode_row(const void *problem, int64_t row) {
    const SgbEncodingArgs *args = problem;
    const int k = args->to.k;
    unsigned char *codes = sgb_pointer(sgb_activation_code(&args->to, row, 0));
    SGB_CPU_ALIGNED float values[SGB_FP8_BLOCK];
    for (int first = 0; first < k; first += SGB_FP8_BLOCK) {
        const int count = (int)sgb_min(k - first, SGB_FP8_BLOCK);
        sgb_load_run(args->from.type, args->from.x + 2 * (uint64_t)(row * args->pitch + first), 2, count,
                     values);
        const float scale = sgb_scale_for(SGB_CODE_E4M3, sgb_largest_of_run(values, count, 0.0F));
        sgb_store(SGB_TYPE_F32, sgb_activation_scale(&args->to, row, first / SGB_FP8_BLOCK), scale);
        sgb_encode_run(SGB_CODE_E4M3, values, count, scale, codes + first);
    }
    memset(codes + k, 0, (size_t)(sgb_code_pitch(k) - k));
}

SGB_FUSED_TASK(encode_row)

int32_t sgb_cpu_fp8_encode(const SgbCpu *cpu, const void *problem) {
    SgbEncodingArgs args = *(const SgbEncodingArgs *)problem;
    SgbRowArgs *from = &args.from;
    void *room = NULL;
    int32_t status = SGB_OK;
    if (from->weight || args.activation != SGB_NOT_GATED) {
        if (!from->out &&
            !(from->out = (uintptr_t)(room = sgb_allocate((size_t)from->rows, 2 * (size_t)from->length))))
            return SGB_ERR_NO_MEMORY;
        status = from->weight
                     ? sgb_cpu_rows(cpu, &(SgbRowProblem){{*from}, 1})
                     : sgb_cpu_gated(cpu, &(SgbGatedArgs){from->out, from->x, args.up, .rows = from->rows,
                                                          from->length, args.pitch, from->length,
                                                          args.activation, from->type});
        from->x = from->out, args.pitch = from->length;
    }
    if (status == SGB_OK)
        sgb_cpu_for(cpu, from->rows, from->length, encode_row_for(cpu), &args);
    free(room);
    return status;
}
