// Rotary embeddings: the entry points, the CPU's loop and the launch.
#include "sgemm_bi/rope.h"

#include "cpu/runs.h"
#include "ops/attention/tensors.h"
#include "rope/args.h"
#include "runtime/operation.h"

enum { RUN = 8, THREADS = 128, INTERLEAVED_SLOT = 3 };

static int64_t count_runs(int64_t head_dim, int64_t half) {
    return sgb_ceil_div(half, RUN) + sgb_ceil_div(head_dim - 2 * half, RUN);
}

static int32_t check_numbers(SgbRope *r) {
    const struct {
        const char *name;
        int64_t value;
    } sizes[] = {{"batch", r->batch},         {"heads", r->heads},       {"num_kv_heads", r->num_kv_heads},
                 {"positions", r->positions}, {"head_dim", r->head_dim}, {"rotary_dim", r->rotary_dim}};
    for (size_t i = 0; i < SGB_COUNT(sizes); i++)
        SGB_TRY(sgb_check_not_negative(sizes[i].name, sizes[i].value));
    SGB_TRY(sgb_check_dtype("dtype", r->dtype));
    SGB_TRY(sgb_check_dtype("out_dtype", r->out_dtype));
    SGB_TRY(sgb_check_dtype("table_dtype", r->table_dtype));
    if (r->style > 7 || r->style % 4 == SGB_ROPE_PAIR_TABLES)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "style is 0x%" PRIx32
                        ", with an unknown bit, or tables of pairs that are not interleaved",
                        r->style);
    r->rotary_dim = r->rotary_dim ? r->rotary_dim : r->head_dim;
    if (r->rotary_dim % 2 || r->rotary_dim > r->head_dim)
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "rotary_dim is %" PRId64 ", not an even number up to head_dim (%" PRId64 ")",
                        r->rotary_dim, r->head_dim);
    const int64_t rows = sgb_times(sgb_times(r->batch, r->positions), sgb_plus(r->heads, r->num_kv_heads));
    if (sgb_times(rows, count_runs(r->head_dim, r->rotary_dim / 2)) > SGB_MAX_UNITS ||
        r->head_dim > SGB_MAX_UNITS)
        return sgb_fail(SGB_ERR_UNCOVERED, "%" PRId64 " heads of %" PRId64 " are more than one call covers",
                        rows, r->head_dim);
    return SGB_OK;
}

static int32_t check(SgbRope r, bool backward, SgbRopeArgs *args, SgbOutline *outline) {
    SGB_TRY(check_numbers(&r));
    const int size = sgb_type_size(r.dtype), out_size = sgb_type_size(r.out_dtype),
              table_size = sgb_type_size(r.table_dtype);
    const SgbHeadsShape queries = {r.batch, r.heads, r.positions},
                        keys = {r.batch, r.num_kv_heads, r.positions}, tables = {r.batch, 1, r.positions};
    const SgbHeadsTensor tensors[] = {{"q", &r.q, &args->x[0], queries, r.head_dim, size},
                                      {"k", &r.k, &args->x[1], keys, r.head_dim, size},
                                      {"cos", &r.cos, &args->cos, tables, r.rotary_dim, table_size},
                                      {"sin", &r.sin, &args->sin, tables, r.rotary_dim, table_size},
                                      {"q_out", &r.q_out, &args->out[0], queries, r.head_dim, out_size, true},
                                      {"k_out", &r.k_out, &args->out[1], keys, r.head_dim, out_size, true}};
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *args = (SgbRopeArgs){.batch = (int32_t)r.batch,
                          (int32_t)r.heads,
                          (int32_t)r.head_dim,
                          (int32_t)(r.rotary_dim / 2),
                          r.dtype,
                          r.out_dtype,
                          r.table_dtype,
                          backward,
                          (r.style & SGB_ROPE_INTERLEAVED) != 0,
                          (r.style & SGB_ROPE_PAIR_TABLES) != 0,
                          r.style & SGB_ROPE_UNROUNDED ? SGB_F32 : r.out_dtype};
    for (size_t i = 0; i < SGB_COUNT(tensors); i++)
        SGB_TRY(sgb_place_heads(&tensors[i], outline));
    if (outline->has_work) {
        args->heads = sgb_divisor(r.heads + r.num_kv_heads);
        args->positions = sgb_divisor(r.positions);
        args->across = sgb_divisor(count_runs(r.head_dim, args->half));
    }
    return SGB_OK;
}

static int32_t check_forward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(*(const SgbRope *)descriptor, false, problem, outline);
}

static int32_t check_backward(const void *descriptor, void *problem, SgbOutline *outline) {
    return check(*(const SgbRope *)descriptor, true, problem, outline);
}

static int64_t count_rows(const SgbRopeArgs *args) {
    return (int64_t)args->batch * args->positions.value * args->heads.value;
}

static inline void load(int type, uint64_t row, int64_t column, int64_t step, int count, float *values) {
    const int size = sgb_type_size(type);
    sgb_load_run(type, row + (uint64_t)(column * size), step * size, count, values);
}

// The first or the second elements of `count` pairs.
static inline void rotate_run(const SgbRopeArgs *args, SgbRopeRow row, int64_t pair, int side, int count) {
    const int64_t step = 1 + args->interleaved, apart = args->interleaved ? 1 : args->half;
    const int64_t column = pair * step + side * apart, partner = pair * step + !side * apart;
    const int64_t size = sgb_type_size(args->out_type), table_step = args->pair_tables ? 1 : step;
    const int backward = args->backward;
    SGB_CPU_ALIGNED float x[SGB_CPU_RUN], other[SGB_CPU_RUN], cosines[SGB_CPU_RUN], sines[SGB_CPU_RUN];
    load(args->type, row.x, column, step, count, x);
    load(args->type, row.x, partner, step, count, other);
    load(args->table_type, row.cos, args->pair_tables ? pair : column, table_step, count, cosines);
    load(args->table_type, row.sin,
         args->pair_tables ? pair
         : backward        ? partner
                           : column,
         table_step, count, sines);
    SGB_UNROLL // with a constant, the loop can be vectorised
        for (int type = SGB_TYPE_F32; type <= SGB_TYPE_F16;
             type++) for (int i = 0; type == args->product_type && i < count; i++) x[i] =
            sgb_rotated(type, side, backward, x[i], other[i], cosines[i], sines[i]);
    sgb_store_run(args->out_type, row.out + (uint64_t)(column * size), step * size, count, x);
}

static void rotate_row(const void *problem, int64_t number) {
    const SgbRopeArgs *args = problem;
    const SgbRopeRow row = sgb_rope_row(args, (uint32_t)number);
    const int64_t size = sgb_type_size(args->out_type);
    for (int64_t pair = 0; pair < args->half; pair += SGB_CPU_RUN)
        for (int side = 0; side < 2; side++)
            rotate_run(args, row, pair, side, (int)sgb_min(args->half - pair, SGB_CPU_RUN));
    for (int64_t column = 2LL * args->half; column < args->head_dim; column += SGB_CPU_RUN) {
        const int count = (int)sgb_min(args->head_dim - column, SGB_CPU_RUN);
        SGB_CPU_ALIGNED float x[SGB_CPU_RUN];
        load(args->type, row.x, column, 1, count, x);
        sgb_store_run(args->out_type, row.out + (uint64_t)(column * size), size, count, x);
    }
}

SGB_FUSED_TASK(rotate_row)

static int32_t on_cpu(const SgbCpu *cpu, const void *problem) {
    const SgbRopeArgs *args = problem;
    sgb_cpu_for(cpu, count_rows(args), 32L + args->head_dim, rotate_row_for(cpu), args);
    return SGB_OK;
}

// The slots are for mixed types, then for each 16-bit type, and last for interleaved pairs of any.
static void emit(SgbSink *sink, const void *problem, const void *choice) {
    const SgbRopeArgs *args = problem;
    SgbStep step;
    (void)choice;
    const bool alike =
        args->type == args->out_type && args->type == args->table_type && args->type == args->product_type;
    sgb_start_step(&step, args->interleaved ? INTERLEAVED_SLOT : alike ? args->type : 0, args, sizeof *args);
    step.block[0] = THREADS;
    step.grid[0] = (uint32_t)sgb_ceil_div(count_rows(args) * args->across.value, THREADS);
    sgb_emit(sink, SGB_FAMILY_ROPE, &step);
}

static const char *const KERNELS[] = {"rope", "rope_bf16", "rope_f16", "rope_interleaved"};

static int count_slots(void) {
    return SGB_COUNT(KERNELS);
}

static bool describe(const SgbDevice *device, int slot, SgbKernelSpec *spec) {
    (void)device;
    sgb_start_spec(spec, SGB_FAMILY_ROPE, slot, KERNELS[slot], "rope/rope.cu");
    sgb_define(spec, "TYPE", slot % INTERLEAVED_SLOT ? slot : -1);
    sgb_define(spec, "INTERLEAVED", slot == INTERLEAVED_SLOT);
    return true;
}

SGB_DESCRIPTOR(SgbRope, style, 0, .q_out.base = 1, .q.base = 1, .k_out.base = 1, .k.base = 1, .cos.base = 1,
               .sin.base = 1);
SGB_OPERATION(rope, SgbRope, SgbRopeArgs, SGB_FAMILY_ROPE, check_forward, on_cpu, NULL, emit);
SGB_OPERATION(rope_backward, SgbRope, SgbRopeArgs, SGB_FAMILY_ROPE, check_backward, on_cpu, NULL, emit);

static const SgbKernelTable kernels = {count_slots, describe, sgb_no_variant};
const SgbOp sgb_rope_op = {"rope", SGB_FAMILY_ROPE, &kernels,
                           (const SgbOperation *const[]){&rope_operation, &rope_backward_operation, NULL}};
