// Weighted sums of gathered rows: the checks, the CPU's loops and the launch.
#include "cpu/runs.h"
#include "gather/args.h"
#include "ops/gather/gather.h"

_Static_assert(SGB_U8 == SGB_TYPE_U8, "kernels and callers number the types alike");

static int32_t check_type(const char *name, int32_t dtype) {
    return dtype == SGB_U8 ? SGB_OK : sgb_check_wide_dtype(name, dtype);
}

int32_t sgb_check_gather(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbGather *g = descriptor;
    SGB_TRY(check_type("dtype", g->dtype));
    SGB_TRY(check_type("out_dtype", g->out_dtype));
    SGB_TRY(sgb_check_not_negative("rows", g->rows));
    SGB_TRY(sgb_check_not_negative("length", g->length));
    SGB_TRY(sgb_check_not_negative("out_length", g->out_length));
    SGB_TRY(sgb_check_not_negative("terms", g->terms));
    SGB_TRY(sgb_check_not_negative("inner", g->inner));
    const int64_t inner = sgb_max(g->inner, 1), row = sgb_times(g->length, inner),
                  out_row = sgb_times(g->out_length, inner);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F64);
    *(SgbGatherArgs *)problem =
        (SgbGatherArgs){g->out,    g->x,          g->starts, g->sources, g->weights, g->rows,
                        g->length, g->out_length, g->terms,  inner,      g->dtype,   g->out_dtype};
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("x", g->x, sgb_wide_size(g->dtype), g->rows, row, row)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("starts", g->starts, 8, 1, sgb_plus(g->out_length, 1), 0)));
    SGB_TRY(sgb_reads(outline, sgb_matrix_region("sources", g->sources, 8, 1, g->terms, 0)));
    SGB_TRY(sgb_reads(outline, sgb_optional_vector("weights", g->weights, 8, g->terms)));
    return sgb_writes(
        outline, sgb_matrix_region("out", g->out, sgb_wide_size(g->out_dtype), g->rows, out_row, out_row));
}

// A task's lanes share their terms. They go along `inner`, or along the rows where that is short.
typedef struct {
    SgbGatherArgs args;
    bool along_rows;
    int64_t runs, pieces; // of the lanes, and of the places
} Job;

enum { PLACES = 32, ROW_LANES = 16, SHORT_INNER = 8 };

static inline void add_term(int type, uint64_t x, int64_t first, int64_t step, int count, double weight,
                            double *restrict sums) {
    for (int i = 0; i < count; i++)
        sums[i] = fma(weight, sgb_load_wide(type, x, first + i * step), sums[i]);
}

// With constants, that loop can be vectorised.
static inline void add_any_term(int type, uint64_t x, int64_t first, int64_t step, int count, double weight,
                                double *sums) {
    if (type == SGB_TYPE_F32)
        add_term(SGB_TYPE_F32, x, first, step, count, weight, sums);
    else if (type == SGB_TYPE_U8)
        add_term(SGB_TYPE_U8, x, first, step, count, weight, sums);
    else
        add_term(type, x, first, step, count, weight, sums);
}

static void sum_piece(const void *problem, int64_t task) {
    const Job job = *(const Job *)problem;
    const SgbGatherArgs *args = &job.args;
    const int64_t piece = task % job.pieces, run = task / job.pieces % job.runs,
                  rest = task / job.pieces / job.runs;
    const int64_t row = job.along_rows ? run * ROW_LANES : rest,
                  column = job.along_rows ? rest : run * SGB_CPU_RUN;
    const int count = (int)(job.along_rows ? sgb_min(args->rows - row, ROW_LANES)
                                           : sgb_min(args->inner - column, SGB_CPU_RUN));
    const int64_t out_step = job.along_rows ? args->out_length * args->inner : 1;
    SGB_CPU_ALIGNED double sums[SGB_CPU_RUN];
    for (int64_t place = piece * PLACES; place < sgb_min((piece + 1) * PLACES, args->out_length); place++) {
        memset(sums, 0, sizeof *sums * (size_t)count);
        for (int64_t term = sgb_first_term(args, place); term < sgb_first_term(args, place + 1); term++) {
            const int64_t source = sgb_term_source(args, term),
                          first = (row * args->length + source) * args->inner + column;
            const double weight = sgb_term_weight(args, term);
            if (source >= 0 && job.along_rows)
                add_any_term(args->type, args->x, first, args->length * args->inner, count, weight, sums);
            else if (source >= 0)
                add_any_term(args->type, args->x, first, 1, count, weight, sums);
        }
        const int64_t first = (row * args->out_length + place) * args->inner + column;
        for (int i = 0; i < count; i++)
            sgb_store_wide(args->out_type, args->out, first + i * out_step, sums[i]);
    }
}

SGB_FUSED_TASK(sum_piece)

int32_t sgb_cpu_gather(const SgbCpu *cpu, const void *problem) {
    const SgbGatherArgs *args = problem;
    const bool along_rows = args->inner < SHORT_INNER && args->rows > args->inner;
    const int64_t lanes = along_rows ? args->rows : args->inner, run = along_rows ? ROW_LANES : SGB_CPU_RUN;
    const Job job = {*args, along_rows, sgb_ceil_div(lanes, run), sgb_ceil_div(args->out_length, PLACES)};
    sgb_cpu_for(cpu, job.pieces * job.runs * (along_rows ? args->inner : args->rows),
                sgb_times(PLACES + args->terms / job.pieces, 4 + sgb_min(lanes, run)), sum_piece_for(cpu),
                &job);
    return SGB_OK;
}

enum { FEW_RESULTS = 1 << 14, MANY_TERMS = 16 }; // for which a GPU gives each result a warp

void sgb_emit_gather(SgbSink *sink, const void *problem, const void *choice) {
    const SgbGatherArgs *args = problem;
    const int64_t results = args->rows * args->out_length * args->inner;
    const bool by_warps = results <= FEW_RESULTS && args->terms / args->out_length >= MANY_TERMS;
    SgbStep step;
    (void)choice;
    sgb_start_step(&step, by_warps ? SGB_LONG_SUMS_SLOT : SGB_GATHER_SUM_SLOT, args, sizeof *args);
    if (by_warps) {
        step.block[0] = 32;
        step.grid[0] = (uint32_t)results;
    } else {
        sgb_spread_over_cells(&step, 1, sgb_ceil_div(args->rows, SGB_GATHER_ROWS),
                              args->out_length * args->inner);
    }
    sgb_emit(sink, SGB_FAMILY_GATHER, &step);
}
