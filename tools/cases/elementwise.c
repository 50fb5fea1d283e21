// The cases of the element-wise functions.
#include "ops/elementwise/elementwise.h"

#include "harness/table.h"

// Lays the dimensions out from `innermost` on, round the rank. Bit i of `broadcast` leaves dimension i out.
static int64_t lay_out(const SgbElementwise *e, SgbOperand *t, int innermost, uint64_t broadcast, int gap) {
    int64_t span = 1;
    for (int i = 0; i < e->rank; i++) {
        const int dimension = (innermost + e->rank - i) % e->rank;
        t->strides[dimension] = broadcast >> dimension & 1 ? 0 : span + gap;
        span += t->strides[dimension] * (e->sizes[dimension] - 1);
    }
    return span;
}

static void add_tensor(Case *c, SgbElementwise *e, int index, bool plain, Values values, uint64_t *random) {
    static const char *const NAMES[] = {"out", "a", "b", "c"};
    SgbOperand *t = (SgbOperand *[]){&e->out, &e->a, &e->b, &e->c}[index];
    const uint64_t seed = random_bits(random);
    t->dtype = index && seed % 11 == 0 ? SGB_BOOL : (int32_t)(seed / 11 % 3);
    t->value = (float)random_between(random, -8, 8) / 4;
    if (index > 1 && random_one_in(random, 5))
        return;
    const int size = t->dtype == SGB_BOOL ? 1 : sgb_type_size(t->dtype);
    const bool odd = !plain && random_one_in(random, 2);
    const int64_t span = lay_out(e, t, odd ? (int)(seed >> 20 & 7) : e->rank - 1,
                                 odd && index ? seed >> 24 & seed >> 32 : 0, odd && seed >> 40 & 1);
    unsigned char *first =
        (index ? case_input : case_output)(c, NAMES[index], &t->base, span * size, odd ? size : 0);
    for (int64_t i = 0; t->dtype == SGB_BOOL && !c->hollow && i < span; i++)
        first[i] = (unsigned char)(seed >> i % 61 & 3);
    if (index && t->dtype != SGB_BOOL)
        fill_matrix(c, first, t->dtype, 1, span, 0, values, seed);
}

// Later functions stay out of the digest, which never changes.
enum { DIGESTED_FUNCTIONS = SGB_F_CLAMP + 1 };

static bool make(Case *c, Draw *draw) {
    const int functions = draw->row->use == DIGESTED ? (int)DIGESTED_FUNCTIONS : (int)SGB_FUNCTION_COUNT;
    const int function = draw->index % functions, lap = draw->index / functions;
    uint64_t fixed = (uint64_t)draw->index, *random = draw->row->use == DIGESTED ? &fixed : &draw->random;
    const bool plain = lap < VALUES_KINDS;
    SgbElementwise *e = case_start(
        c, "elementwise", &(SgbElementwise){.function = function, .p = 1.25F, .q = 3.5F, .r = 0.75F});
    e->rank = plain ? 1 : (int32_t)random_between(random, 0, 5);
    for (int i = 0; i < e->rank; i++)
        e->sizes[i] = plain ? 2000 + lap : random_size(random, i + 1 == e->rank ? 7 : 2);
    case_describe(c, "%s, rank %d, lap %d", sgb_functions[function].name, e->rank, lap);
    for (int i = 0; i <= sgb_functions[function].operands; i++)
        add_tensor(c, e, i, plain, (Values)(lap % VALUES_KINDS), random);
    return true;
}

// Whole, aligned runs of one 16-bit type take a path of their own. Two laps have every value of a type.
static bool make_packed(Case *c, Draw *draw) {
    const int function = draw->index % SGB_FUNCTION_COUNT, lap = draw->index / SGB_FUNCTION_COUNT;
    if (!sgb_is_activation(function))
        return false;
    const int64_t count = lap < 2 ? 1 << 16 : 8 * random_size(&draw->random, 10);
    SgbElementwise *e =
        case_start(c, "elementwise", &(SgbElementwise){.sizes = {count}, .rank = 1, .function = function});
    SgbOperand *const tensors[] = {&e->out, &e->a, &e->b, &e->c};
    case_describe(c, "%s, %d packed, lap %d", sgb_functions[function].name, (int)count, lap);
    for (int i = 0; i <= sgb_functions[function].operands; i++) {
        const uint64_t step = random_bits(&draw->random) | 1;
        *tensors[i] = (SgbOperand){0, {1}, lap % 2 ? SGB_F16 : SGB_BF16};
        uint16_t *first =
            (i ? case_input : case_output)(c, i ? "an operand" : "out", &tensors[i]->base, 2 * count, 0);
        for (int64_t j = 0; i && !c->hollow && j < count; j++)
            first[j] = (uint16_t)((uint64_t)j * step);
    }
    return true;
}

// On M x K elements.
static bool make_timed(Case *c, Draw *draw) {
    const int function = draw->index;
    const int64_t count = draw->shape.m * draw->shape.k;
    SgbElementwise *e = case_start(
        c, "elementwise",
        &(SgbElementwise){.sizes = {count}, .rank = 1, .function = function, .p = 1, .q = 20, .r = 1});
    SgbOperand *const tensors[] = {&e->out, &e->a, &e->b, &e->c};
    case_describe(c, "%s", sgb_functions[function].name);
    for (int i = 0; i <= sgb_functions[function].operands; i++) {
        *tensors[i] = (SgbOperand){0, {1}, SGB_BF16};
        void *first =
            (i ? case_input : case_output)(c, i ? "an operand" : "out", &tensors[i]->base, 2 * count, 0);
        fill_quickly(c, first, SGB_BF16, i ? count : 0, (uint64_t)i);
        c->buffers[i].rotates = true;
    }
    c->label =
        (Label){sgb_functions[function].name, SGB_BF16, SGB_TIER_SCALAR, draw->shape.m, draw->shape.k, 1,
                .bytes = case_bytes(c)};
    return true;
}

const Row elementwise_rows[] = {
    {"random layouts", EACH_VARIANT, make, 20 * SGB_FUNCTION_COUNT, 10 * SGB_FUNCTION_COUNT + 1},
    {"packed activations", EACH_VARIANT, make_packed, 4 * SGB_FUNCTION_COUNT, 1},
    {"digest", DIGESTED, make, (VALUES_KINDS + 1) * DIGESTED_FUNCTIONS},
    {"elementwise", TIMED, make_timed, SGB_FUNCTION_COUNT, .shapes = (const Shape[]){{4096, 4096, 1}, {0}}},
    {NULL}};
