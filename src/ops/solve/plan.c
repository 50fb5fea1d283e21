// Each kind of step has one kernel, in the slot of its number.
#include "sgemm_bi/solve.h"

#include "ops/solve/solve.h"

static const struct {
    const char *name, *file;
    int threads, shared_bytes;
} KERNELS[] = {
    [SGB_MULTIPLY] = {"solve_multiply", "solve/multiply.cu", SGB_SOLVE_THREADS, 17 << 10},
    [SGB_SUBSTITUTE] = {"solve_substitute", "solve/substitute.cu", SGB_SUBSTITUTE_THREADS, 8 << 10},
    [SGB_ELIMINATE] = {"solve_eliminate", "solve/eliminate.cu", SGB_SOLVE_THREADS, 128}};

static int count_slots(void) {
    return SGB_SOLVE_STEPS;
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_SOLVE, slot, KERNELS[slot].name, KERNELS[slot].file);
    spec->info.threads = KERNELS[slot].threads;
    spec->info.shared_bytes = KERNELS[slot].shared_bytes;
    sgb_define(spec, "SHARED_BYTES", KERNELS[slot].shared_bytes);
    sgb_define(spec, "PLAIN_POINTERS", 1);
    return true;
}

const SgbKernelTable sgb_solve_kernels = {count_slots, describe, sgb_no_variant};

static void emit_step(void *sink, int kind, const SgbSolveArgs *args) {
    const int64_t parts = kind == SGB_MULTIPLY
                              ? sgb_ceil_div(args->m, SGB_SOLVE_TILE) * sgb_ceil_div(args->n, SGB_SOLVE_TILE)
                          : kind == SGB_SUBSTITUTE ? sgb_ceil_div(args->n, SGB_SUBSTITUTE_THREADS)
                                                   : 1;
    SgbStep step;
    sgb_start_step(&step, kind, args, sizeof *args);
    step.block[0] = (uint32_t)KERNELS[kind].threads;
    step.shared_bytes = (uint32_t)KERNELS[kind].shared_bytes;
    step.grid[0] = (uint32_t)sgb_min(args->batch * parts, SGB_MAX_UNITS);
    sgb_emit(sink, SGB_FAMILY_SOLVE, &step);
}

void sgb_emit_solve(SgbSink *sink, const void *problem, const void *choice) {
    (void)choice;
    sgb_solve_in_steps(problem, emit_step, sink);
}
