// The cases of the dense GEMM and the bias gradient.
#include "cases/dense.h"

#include "harness/race.h"

// The transposes that have kernels of their own.
static const uint32_t LAYOUTS[] = {0, SGB_TRANSPOSE_A, SGB_TRANSPOSE_B};
enum { SORTS = KINDS * SGB_COUNT(LAYOUTS), EDGES = 24 };

static Gemm of_sort(int sort) {
    return gemm_of_kind(sort, 0, 0, 0, LAYOUTS[sort / KINDS]);
}

// Around the kernel's tile, for each type and layout that it takes.
static bool make_edges(Case *c, Draw *draw) {
    const SgbKernelInfo *kernel = draw->kernel;
    const int i = draw->index % EDGES;
    uint64_t *random = &draw->random;
    Gemm gemm = of_sort(draw->index / EDGES);
    SgbProduct *p = &gemm.product;
    if (kernel->tier != p->tier || !(kernel->dtypes >> p->dtype & 1) || !(kernel->layouts >> p->flags & 1))
        return false;
    gemm.bias_gradient = kernel->role == SGB_KERNEL_BIAS_GRADIENT;
    p->m = around(kernel->tile_m, i, random);
    p->n = around(kernel->tile_n, i + i / 6 + 2, random);
    // Long reductions go round the stages more than once.
    p->k = i % 2 ? around(kernel->tile_k, i / 2, random)
                 : kernel->tile_k * (2 * kernel->stages + 1) + random_between(random, -9, 9);
    if (gemm.bias_gradient && i % 4 == 0)
        p->k += 2 * (int64_t)SGB_GRADIENT_SEGMENT;
    gemm_vary(&gemm, random);
    if (i % 3 != 1) // some variants write only whole 16-byte chunks
        p->n = i % 6 == 0 ? p->n : sgb_round_up(p->n, 8);
    gemm_scatter(&gemm, i % 3 != 1, random);
    gemm_case(c, &gemm);
    return true;
}

// An output with more tiles than the GPU has blocks: with a bias, or accumulating three segments.
// The same kernels serve bf16 and f16, so those take one of the two each.
static bool make_many_tiles(Case *c, Draw *draw) {
    const bool accumulates = draw->index >= SORTS;
    Gemm gemm = of_sort(draw->index % SORTS);
    SgbProduct *p = &gemm.product;
    if (p->dtype == (accumulates ? SGB_BF16 : SGB_F16))
        return false;
    p->m = p->tier == SGB_TIER_TENSOR ? 2248 : 1096;
    p->n = p->tier == SGB_TIER_TENSOR ? 2952 : 2040;
    p->k = accumulates ? 584 : 136;
    p->segment = accumulates ? 256 : 0;
    p->out_dtype = accumulates ? SGB_F32 : p->dtype;
    p->c_shape = SGB_ADDEND_ROW;
    gemm.addend = accumulates ? ADDEND_IN_PLACE : ADDEND_APART;
    gemm.seed = random_bits(&draw->random);
    gemm.quick = true;
    gemm_case(c, &gemm);
    return true;
}

// Small tiles stream such weights past L2, or with two tiles of rows share them in pairs.
static bool make_large_weights(Case *c, Draw *draw) {
    Gemm gemm =
        gemm_of_kind(3, draw->index % 2 ? 120 : 40, 4104, 4136, draw->index / 2 ? SGB_TRANSPOSE_B : 0);
    gemm.seed = random_bits(&draw->random);
    gemm.quick = true;
    gemm_case(c, &gemm);
    return true;
}

// Small tiles share B in pairs here too, and the last tile has no partner.
static bool make_narrow(Case *c, Draw *draw) {
    static const uint32_t FLAGS[] = {0, SGB_TRANSPOSE_B, SGB_TRANSPOSE_A};
    Gemm gemm = gemm_of_kind(3, 8600, 24, 2312, FLAGS[draw->index]);
    gemm.seed = random_bits(&draw->random);
    gemm.quick = true;
    gemm_case(c, &gemm);
    return true;
}

static bool make_random(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    int64_t sizes[3];
    for (int j = 0; j < 3; j++)
        sizes[j] = random_size(random, (draw->small ? 7 : 9) + (j == 2));
    Gemm gemm = gemm_of_kind((int)random_between(random, 0, KINDS - 1), sizes[0], sizes[1], sizes[2],
                             (uint32_t)draw->index % 4);
    gemm_vary(&gemm, random);
    gemm_scatter(&gemm, random_one_in(random, 2), random);
    gemm.bias_gradient = random_one_in(random, 20);
    gemm_case(c, &gemm);
    return true;
}

static bool make_tiny(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    int64_t sides[3];
    for (int j = 0; j < 3; j++)
        sides[j] = random_between(random, 1, 16);
    Gemm gemm = gemm_of_kind(draw->index, sides[0], sides[1], sides[2], (uint32_t)draw->index / KINDS % 4);
    gemm_vary(&gemm, random);
    gemm.product.batch = random_between(random, 300, 400);
    gemm.product.segment = 0;
    gemm_scatter(&gemm, random_one_in(random, 2), random);
    gemm_case(c, &gemm);
    return true;
}

// The forward GEMM, dX and dW, for each type and tier, and then db.
static bool make_layer(Case *c, Draw *draw) {
    const int i = draw->index;
    const int64_t scale = draw->small ? 1 : 8;
    Gemm gemm = i / KINDS < 2
                    ? gemm_of_kind(i, 41 * scale, 72 * scale, 129 * scale, i / KINDS ? SGB_TRANSPOSE_B : 0)
                    : gemm_of_dw(i, 9001, 9 * scale, (i / KINDS == 2 ? 17 : 255) * scale);
    gemm.bias_gradient = i / KINDS == 3;
    gemm_case(c, &gemm);
    return true;
}

// With the row's option, a persistent block takes several tiles.
static bool make_continued(Case *c, Draw *draw) {
    uint64_t *random = &draw->random;
    const int64_t scale = draw->row->option && !draw->small ? 2400 : 0;
    Gemm gemm = gemm_of_kind(draw->index, scale + 1 + random_size(random, 8),
                             scale + 8 + 8 * random_size(random, 6) - draw->index / KINDS % 2,
                             1 + random_size(random, 8), SGB_TRANSPOSE_A | SGB_CONTINUED);
    gemm.addend = draw->index / KINDS / 2 % 2 ? ADDEND_IN_PLACE : ADDEND_APART;
    gemm.product.c_dtype = SGB_F32;
    gemm.product.c_shape = SGB_ADDEND_MATRIX;
    gemm.product.out_dtype = gemm.addend == ADDEND_IN_PLACE ? SGB_F32 : gemm.product.dtype;
    gemm.product.batch = scale ? 1 : random_between(random, 1, 2);
    gemm.values = scale ? VALUES_ORDINARY : random_values(random);
    gemm_scatter(&gemm, draw->index / KINDS % 2 == 0, random);
    gemm_case(c, &gemm);
    return true;
}

// Enough rows for every size of batch.
static bool make_tall(Case *c, Draw *draw) {
    const int64_t width = draw->small ? 40 : 1024;
    const Gemm gemm =
        gemm_of_kind(draw->index, 2100, width, width, draw->index / KINDS ? SGB_TRANSPOSE_B : 0);
    gemm_case(c, &gemm);
    return true;
}

enum { OPERAND_TYPE = -1 };

static const struct {
    int64_t m, n, k, batch, segment;
    uint32_t flags;
    Addend addend;
    int c_shape, out_dtype;
} PROBLEMS[] = {
    {37, 72, 200, 1, 0, 0, ADDEND_APART, SGB_ADDEND_ROW, OPERAND_TYPE},                   // forward
    {1, 130, 1031, 1, 0, SGB_TRANSPOSE_B, ADDEND_NONE, 0, OPERAND_TYPE},                  // one row
    {130, 33, 75, 1, 0, SGB_TRANSPOSE_B, ADDEND_NONE, 0, SGB_F32},                        // dX
    {8, 16, 9001, 1, SGB_GRADIENT_SEGMENT, SGB_TRANSPOSE_A, ADDEND_IN_PLACE, 0, SGB_F32}, // dW
    {19, 21, 333, 3, 64, SGB_TRANSPOSE_A | SGB_TRANSPOSE_B | SGB_SCALED, ADDEND_APART, SGB_ADDEND_MATRIX,
     SGB_F32},
    {64, 64, 3, 2, 0, SGB_SCALED, ADDEND_APART, SGB_ADDEND_COLUMN, OPERAND_TYPE},
    {5, 9, 0, 1, 0, SGB_SCALED, ADDEND_APART, SGB_ADDEND_MATRIX, OPERAND_TYPE}, // no terms
};

// Each type and kind of values has the PROBLEMS, and then on the scalar tier a bias gradient.
enum { PER_VALUES = SGB_COUNT(PROBLEMS) + 1, PER_TYPE = VALUES_KINDS * PER_VALUES };

static bool make_digested(Case *c, Draw *draw) {
    const int tier = draw->row->tier, type = draw->row->dtype + draw->index / PER_TYPE;
    const size_t i = (size_t)draw->index % PER_VALUES;
    const Values values = (Values)(draw->index % PER_TYPE / PER_VALUES);
    const uint64_t seed = 1000 * (uint64_t)(10 * type + (int)values);
    if (i < SGB_COUNT(PROBLEMS))
        gemm_case(c,
                  &(Gemm){{.m = PROBLEMS[i].m,
                           .n = PROBLEMS[i].n,
                           .k = PROBLEMS[i].k,
                           .batch = PROBLEMS[i].batch,
                           .segment = PROBLEMS[i].segment,
                           .dtype = type,
                           .out_dtype = PROBLEMS[i].out_dtype == OPERAND_TYPE ? type : PROBLEMS[i].out_dtype,
                           .c_shape = PROBLEMS[i].c_shape,
                           .tier = tier,
                           .flags = PROBLEMS[i].flags,
                           .alpha = -0.75F,
                           .beta = 1.3F},
                          .addend = PROBLEMS[i].addend,
                          .values = values,
                          .seed = seed + 20 * i});
    else if (tier == SGB_TIER_SCALAR)
        gemm_case(c, &(Gemm){{.n = 45, .k = 9001, .dtype = type},
                             .bias_gradient = true,
                             .values = values,
                             .seed = seed + 900});
    return c->operation != NULL;
}

static const Shape TRAIN[] = {{2048, 768, 3072},   {4096, 1536, 3072}, {2048, 768, 512},  {4096, 4096, 4096},
                              {8192, 4096, 14336}, {16384, 768, 768},  {512, 4096, 4096}, {0}};
static const Shape F32[] = {{2048, 768, 3072},  {4096, 1536, 3072}, {2048, 768, 512},
                            {4096, 4096, 4096}, {16384, 256, 256},  {0}};
static const Shape RAGGED[] = {{4096, 768, 50257}, {1000, 1001, 1003}, {8192, 4096, 16}, {0}};
static const Shape DECODE[] = {{0, 4096, 4096}, {0, 14336, 4096}, {0, 4096, 14336},
                               {0, 4096, 1024}, {0, 768, 3072},   {0}};
static const Shape F32_DECODE[] = {{0, 4096, 4096}, {0, 14336, 4096}, {0, 768, 3072}, {0}};
static const Shape HOST[] = {{128, 256, 256}, {0}};

// A shape with an M has the three GEMMs. One without has the forward one in both layouts, for growing
// batches.
static bool make_timed(Case *c, Draw *draw) {
    static const int ORDER[] = {SGB_FORWARD, SGB_BACKWARD_DX, SGB_BACKWARD_DW};
    static const int64_t BATCHES[] = {1, 16, 64, 128};
    const Row *row = draw->row;
    const int i = draw->index;
    Shape shape = draw->shape;
    if (shape.m && i >= (int)SGB_COUNT(ORDER))
        return false;
    const Layer layer = {shape.m ? ORDER[i] : SGB_FORWARD, row->dtype, row->tier, !shape.m && i % 2};
    shape.m = shape.m ? shape.m : BATCHES[i / 2];
    layer_case(c, layer, shape);
    c->buffers[PART_B].rotates &= !row->host_call;
    return true;
}

static int operation_of(const Label *label) {
    int operation = 0;
    while (label->op != LAYER_OPERATIONS[operation])
        operation++;
    return operation;
}

// The scalar tier's rival is f32, whatever our operands are.
static void enter_cublas(Race *race, const Case *c, const Draw *draw) {
    const Label *of = &c->label;
    const bool widens = of->tier == SGB_TIER_SCALAR && of->dtype != SGB_F32;
    Case wide = {0};
    (void)draw;
    if (widens)
        layer_case(&wide, (Layer){operation_of(of), SGB_F32, of->tier, of->nk}, (Shape){of->m, of->k, of->n});
    race_enter_cublas(race, widens ? &wide : NULL, true);
}

// The layer's own entry point validates and plans every time.
static void call_layer(const Case *c) {
    const Label *of = &c->label;
    const SgbProduct *p = c->descriptor;
    const int operation = operation_of(of);
    const bool swaps = operation == SGB_BACKWARD_DW;
    must(layer_entry(operation, of->tier)(
        c->engine,
        &(SgbGemm){p->out, swaps ? p->b : p->a, swaps ? p->a : p->b, 0, of->m, of->k, of->n, p->dtype}));
}

static bool make_one_layer(Case *c, Draw *draw) {
    const Row *row = draw->row;
    layer_case(c, (Layer){row->option / 2, row->dtype, row->tier, row->option % 2}, draw->shape);
    return true;
}

Row layer_row(const char *suite, Layer layer) {
    return (Row){suite,
                 TIMED,
                 make_one_layer,
                 1,
                 .tier = layer.tier,
                 .dtype = layer.dtype,
                 .option = 2 * layer.operation + layer.nk,
                 .enter_rivals = enter_cublas};
}

#define SUITE(name, count, type, on, list)                                                                   \
    name, TIMED, make_timed, count, .tier = (on), .dtype = (type), .shapes = (list),                         \
                                    .enter_rivals = enter_cublas

const Row dense_rows[] = {
    {"each kernel's edges", EACH_KERNEL, make_edges, SORTS *EDGES},
    {"many tiles", EACH_VARIANT, make_many_tiles, 2 * SORTS},
    {"large weights for few rows", EACH_VARIANT, make_large_weights, 4},
    {"one column of tiles", EACH_VARIANT, make_narrow, 3},
    {"continued chains", EACH_VARIANT, make_continued, 8 * KINDS, 4 * KINDS},
    {"continued chains of many tiles", EACH_VARIANT, make_continued, KINDS, .option = 1},
    {"random shapes and layouts", COMPARED, make_random, 420, 100},
    {"many tiny matrices", COMPARED, make_tiny, 24 * KINDS, 7},
    {"a layer, repeated", COMPARED, make_layer, 4 * KINDS, 4 * KINDS, .repeats = 9},
    {"batch invariance", COMPARED, make_tall, 2 * KINDS, 2 * KINDS, .repeats = 1},
    {"digest", DIGESTED, make_digested, 3 * PER_TYPE, .tier = SGB_TIER_SCALAR, .dtype = SGB_F32},
    {"digest", DIGESTED, make_digested, 2 * PER_TYPE, .tier = SGB_TIER_TENSOR, .dtype = SGB_BF16},
    {SUITE("train", 3, SGB_BF16, SGB_TIER_TENSOR, TRAIN)},
    {SUITE("train", 3, SGB_F16, SGB_TIER_TENSOR, TRAIN)},
    {SUITE("decode", 8, SGB_BF16, SGB_TIER_TENSOR, DECODE)},
    {SUITE("f32", 3, SGB_F32, SGB_TIER_SCALAR, F32)},
    {SUITE("f32-decode", 6, SGB_F32, SGB_TIER_SCALAR, F32_DECODE)},
    {SUITE("typed", 3, SGB_BF16, SGB_TIER_SCALAR, F32)},
    {SUITE("ragged", 3, SGB_BF16, SGB_TIER_TENSOR, RAGGED)},
    {SUITE("portable", 3, SGB_BF16, SGB_TIER_TENSOR, TRAIN), .force = "mma"},
    {SUITE("host", 3, SGB_F32, SGB_TIER_SCALAR, HOST), .host_call = call_layer},
    {SUITE("host", 3, SGB_BF16, SGB_TIER_TENSOR, HOST), .host_call = call_layer},
    {NULL}};
