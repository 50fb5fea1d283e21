// The cases of the gated delta rule and Mamba-2's scan.
#include "cases/sequences.h"
#include "harness/must.h"
#include "harness/table.h"

typedef enum { WHOLE, BACKWARD, CONTINUED, STEP, PASSES } Pass;

typedef struct {
    SgbDelta shape;
    bool has_raw_gates, is_aligned, is_shuffled, is_timed;
    Values values;
    uint64_t seed;
} Setting;

static void fill(const Case *c, const Setting *s, void *to, int type, int64_t rows, int64_t length,
                 int64_t pitch, uint64_t seed) {
    if (s->is_timed)
        fill_quickly(c, to, type, rows * pitch, seed);
    else
        fill_matrix(c, to, type, rows, length, pitch, s->values, s->seed + seed);
}

// Makes the values those of a layer: keys of less than unit length, decays from none to total, and beta from
// 0 to 1.
static void temper(const Case *c, char name, void *to, int type, int64_t rows, int64_t length, int64_t pitch,
                   int64_t width) {
    static const float RATES[] = {0.05F, 0.0F, 2.0F, 0.002F, 300.0F};
    const float shrink = 0.75F / sqrtf((float)width);
    for (int64_t row = 0; !c->hollow && row < rows; row++)
        for (int64_t j = 0; j < length; j++) {
            const uint64_t at = (uintptr_t)to + (uint64_t)((row * pitch + j) * sgb_type_size(type));
            const float x = sgb_load(type, at);
            sgb_store(type, at,
                      name == 'k'   ? x * shrink
                      : name == 'g' ? -fabsf(x) * RATES[j % 5]
                                    : fabsf(x) / (1.0F + fabsf(x)));
        }
}

static void add_inputs(Case *c, const Setting *s, SgbDelta *d, bool backward) {
    const int64_t tokens = d->sequences.tokens,
                  gap = s->is_timed ? 0 : (int64_t)(s->seed % 2) * (s->is_aligned ? 8 : 1);
    const bool has_beta = d->rule == SGB_RULE_DELTA || !s->has_raw_gates;
    int64_t dense = 0;
    const struct {
        const char *name;
        uint64_t *field;
        int64_t *pitch, heads, width;
        int type;
        bool used, tempered;
    } inputs[] = {{"q", &d->q, &d->ld_q, d->key_heads, d->key_dim, d->dtype, true},
                  {"k", &d->k, &d->ld_k, d->key_heads, d->key_dim, d->dtype, true, true},
                  {"v", &d->v, &d->ld_v, d->heads, d->value_dim, d->dtype, true},
                  {"g", &d->g, &d->ld_g, d->heads, 1, d->g_dtype, true, !s->has_raw_gates},
                  {"beta", &d->beta, &d->ld_beta, d->heads, 1, d->beta_dtype, has_beta, !s->has_raw_gates},
                  {"dout", &d->dout, &dense, d->heads, d->value_dim, d->dtype, backward}};
    for (size_t i = 0; i < SGB_COUNT(inputs); i++) {
        const int type = inputs[i].type, size = sgb_type_size(type);
        const int64_t length = inputs[i].heads * inputs[i].width,
                      pitch = length + (inputs[i].pitch == &dense ? 0 : gap);
        if (!inputs[i].used)
            continue;
        *inputs[i].pitch = pitch;
        void *first = case_input(c, inputs[i].name, inputs[i].field, span_bytes(tokens, length, pitch, size),
                                 s->is_aligned ? 0 : size);
        fill(c, s, first, type, tokens, length, pitch, i + 8 * (uint64_t)tokens);
        if (inputs[i].tempered)
            temper(c, inputs[i].name[0], first, type, tokens, length, pitch, inputs[i].width);
    }
    for (int i = 0; s->has_raw_gates && i < 2; i++)
        fill(c, s,
             case_input(c, i ? "dt_bias" : "a_log", i ? &d->dt_bias : &d->a_log,
                        d->heads * sgb_type_size(d->parameter_dtype), 0),
             d->parameter_dtype, 1, d->heads, d->heads, 6 + (uint64_t)i);
}

static SgbDelta *start(Case *c, const Setting *s, bool backward, const Lengths *lengths) {
    SgbDelta *d = case_start(c, backward ? "delta_backward" : "delta", &s->shape);
    add_lengths(c, &d->sequences, lengths);
    add_inputs(c, s, d, backward);
    const int64_t rows = d->sequences.tokens * d->heads, size = sgb_type_size(d->dtype);
    case_output(c, backward ? "dv" : "out", backward ? &d->dv : &d->out, rows * d->value_dim * size, 0);
    if (!backward)
        return d;
    case_output(c, "dq", &d->dq, d->sequences.tokens * d->key_heads * d->key_dim * size, 0);
    case_output(c, "dk", &d->dk, d->sequences.tokens * d->key_heads * d->key_dim * size, 0);
    case_output(c, "dg", &d->dg, 4 * rows, 0);
    if (d->ld_beta)
        case_output(c, "dbeta", &d->dbeta, 4 * rows, 0);
    if (s->has_raw_gates)
        case_output(c, "da_log", &d->da_log, 4 * rows, 0);
    return d;
}

// Its states are those that a call on the `seen` lengths leaves, unless it is timed.
static void go_on(Case *c, const Setting *s, SgbDelta *d, const Lengths *seen, const Draw *draw) {
    int64_t bytes = 0;
    must(sgb_delta_state_bytes(d, &bytes));
    void *states = add_states(c, &d->sequences, bytes, seen, s->is_shuffled);
    if (s->is_timed) {
        fill_quickly(c, states, SGB_BF16, d->sequences.batch * bytes / 2, 0);
        case_buffer(c, &d->sequences.states)->rotates = true;
        return;
    }
    const Lengths none = equal_lengths(seen->count, 0);
    Case earlier = {.hollow = c->hollow};
    SgbDelta *first = start(&earlier, s, false, seen);
    add_states(&earlier, &first->sequences, bytes, &none, s->is_shuffled);
    go_on_from(&earlier, &first->sequences, c, states, draw->producer);
}

static int64_t random_dim(uint64_t *random, int64_t most, bool aligned) {
    const int64_t dim = random_one_in(random, 2) ? most : random_between(random, most / 2 + 1, most);
    return sgb_round_up(dim, aligned ? 8 : 1);
}

// The index goes through the passes, the rules, the 16-bit types and the sizes. The row's option is 1 for
// many sequences.
static Setting random_setting(const Draw *draw, uint64_t *random) {
    static const int64_t DIMS[][2] = {{128, 128}, {16, 24}, {256, 64}, {64, 256}};
    const int sort = draw->index / PASSES, size = draw->row->option                           ? 0
                                                  : draw->small && draw->row->use != DIGESTED ? 1
                                                                                              : sort / 4 % 4;
    const bool scalar = draw->row->tier == SGB_TIER_SCALAR;
    Setting s = {{.rule = sort % 2,
                  .tier = draw->row->tier,
                  .dtype = scalar ? sort / 2 % 3 : SGB_BF16 + sort / 2 % 2,
                  .scale = 0.125F}};
    s.is_aligned = sort < 16 || !random_one_in(random, 4);
    s.has_raw_gates = random_one_in(random, 2);
    s.is_shuffled = random_one_in(random, 2);
    s.values = sort >= 16 && draw->index % PASSES <= BACKWARD ? random_values(random) : VALUES_ORDINARY;
    s.seed = random_bits(random);
    s.shape.key_dim = random_dim(random, DIMS[size][0], s.is_aligned);
    s.shape.value_dim = random_dim(random, DIMS[size][1], s.is_aligned);
    s.shape.key_heads = draw->row->option ? 8 : random_between(random, 1, 2);
    s.shape.heads = s.shape.key_heads * (draw->row->option ? 5 : random_between(random, 1, 3));
    s.shape.g_dtype = (int32_t)random_between(random, 0, 2);
    s.shape.beta_dtype = (int32_t)random_between(random, 0, 2);
    s.shape.parameter_dtype = (int32_t)random_between(random, 0, 2);
    if (s.has_raw_gates && random_one_in(random, 2))
        s.shape.least_dt = 0.25F, s.shape.most_dt = 1.5F;
    return s;
}

static bool make(Case *c, Draw *draw) {
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const Pass pass = (Pass)(draw->index % PASSES);
    const Setting s = random_setting(draw, random);
    const int most = draw->row->use == DIGESTED ? 2 : 4,
              chunks = draw->row->use == DIGESTED || draw->small ? 2 : 4;
    Lengths lengths = draw->row->option ? equal_lengths(2, 4 * SGB_DELTA_CHUNK + 5)
                                        : random_lengths(random, most, SGB_DELTA_CHUNK, chunks);
    lengths = pass == STEP ? equal_lengths(2 * most, 1) : lengths;
    SgbDelta *d = start(c, &s, pass == BACKWARD, &lengths);
    if (pass >= CONTINUED) {
        Lengths seen = {lengths.count, true};
        for (int i = 0; i < seen.count; i++) // the first sequence of a step closes a chunk
            seen.lengths[i] =
                (int32_t)(i == 0 && pass == STEP
                              ? SGB_DELTA_CHUNK * random_between(random, 1, 2) - 1
                              : random_lengths(random, 1, SGB_DELTA_CHUNK, 2).lengths[0] - (i > 0));
        go_on(c, &s, d, &seen, draw);
    }
    case_describe(
        c,
        "rule %d, pass %d, %d tokens in %d sequences, %d / %d heads of %d x %d %s, raw gates %d, values %d",
        d->rule, pass, (int)d->sequences.tokens, lengths.count, (int)d->heads, (int)d->key_heads,
        (int)d->key_dim, (int)d->value_dim, type_name(d->dtype), s.has_raw_gates, s.values);
    return true;
}

// M sequences of K tokens, with N heads of 128 x 128 that share their keys in twos.
static bool make_timed(Case *c, Draw *draw) {
    const Shape shape = draw->shape;
    const bool steps = shape.k == 1, backward = draw->index;
    const Setting s = {{.heads = shape.n,
                        .key_heads = shape.n / 2,
                        .key_dim = 128,
                        .value_dim = 128,
                        .scale = 0.125F,
                        .tier = SGB_TIER_TENSOR,
                        .dtype = SGB_BF16},
                       .is_aligned = true,
                       .is_timed = true};
    Lengths lengths = equal_lengths((int)shape.m, (int)shape.k);
    if (steps && backward)
        return false;
    SgbDelta *d = start(c, &s, backward, &lengths);
    for (int i = 0; i < lengths.count; i++)
        lengths.lengths[i] = 96 + 37 * i;
    if (steps)
        go_on(c, &s, d, &lengths, draw);
    case_describe(c, "%d x %d tokens", (int)shape.m, (int)shape.k);
    c->label =
        (Label){backward ? "delta_bwd" : "delta", SGB_BF16, SGB_TIER_TENSOR, shape.m, shape.k, shape.n};
    return true;
}

const Row delta_rows[] = {
    {"random shapes, tensor cores", EACH_VARIANT, make, 48 * PASSES, 13, .tier = SGB_TIER_TENSOR},
    {"random shapes, scalar", COMPARED, make, 24 * PASSES, 11, .tier = SGB_TIER_SCALAR},
    {"many heads", COMPARED, make, 4 * PASSES, 0, .tier = SGB_TIER_TENSOR, .option = 1},
    {"digest", DIGESTED, make, 6 * PASSES, .tier = SGB_TIER_SCALAR},
    {"digest", DIGESTED, make, 10 * PASSES, .tier = SGB_TIER_TENSOR},
    {"delta", TIMED, make_timed, 2, .shapes = (const Shape[]){{1, 2048, 32}, {0}}},
    {NULL}};
