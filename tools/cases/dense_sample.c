// Turns the description of a dense GEMM into a case.
#include "cases/dense.h"

const char *const LAYER_OPERATIONS[] = {
    [SGB_FORWARD] = "forward", [SGB_BACKWARD_DW] = "dw", [SGB_BACKWARD_DX] = "dx", NULL};

Gemm gemm_of_kind(int kind, int64_t m, int64_t n, int64_t k, uint32_t flags) {
    const int type = type_of_kind(kind);
    return (Gemm){{.m = m,
                   .n = n,
                   .k = k,
                   .dtype = type,
                   .out_dtype = type,
                   .tier = tier_of_kind(kind),
                   .flags = flags},
                  .seed = 100 * (uint64_t)kind};
}

Gemm gemm_of_dw(int kind, int64_t layer_m, int64_t layer_k, int64_t layer_n) {
    Gemm gemm = gemm_of_kind(kind, layer_k, layer_n, layer_m, SGB_TRANSPOSE_A);
    gemm.product.segment = SGB_GRADIENT_SEGMENT;
    gemm.product.out_dtype = SGB_F32;
    gemm.addend = ADDEND_IN_PLACE;
    return gemm;
}

LayerEntry *layer_entry(int operation, int tier) {
    static LayerEntry *const ENTRIES[][3] = {{sgb_forward, sgb_backward_dw, sgb_backward_dx},
                                             {sgb_forward_tc, sgb_backward_dw_tc, sgb_backward_dx_tc}};
    return ENTRIES[tier][operation];
}

void gemm_vary(Gemm *gemm, uint64_t *random) {
    SgbProduct *p = &gemm->product;
    gemm->seed = random_bits(random);
    gemm->values = random_values(random);
    gemm->addend = (Addend)random_between(random, ADDEND_NONE, ADDEND_IN_PLACE);
    p->segment = random_one_in(random, 3) ? 64 << random_between(random, 0, 2) : 0;
    p->out_dtype = random_one_in(random, 8) ? (int32_t)random_between(random, SGB_BF16, SGB_F16) : p->dtype;
    if (p->segment || random_one_in(random, 3))
        p->out_dtype = SGB_F32;
    p->c_dtype = random_one_in(random, 2) ? SGB_F32 : p->dtype;
    p->c_shape =
        random_one_in(random, 2) ? SGB_ADDEND_ROW : (int32_t)random_between(random, 0, SGB_ADDEND_COLUMN);
    p->batch = random_one_in(random, 4) ? random_between(random, 2, 3) : 0;
    for (int part = PART_A; part < PARTS; part++)
        gemm->repeats[part] = random_one_in(random, 4);
    if (random_one_in(random, 3)) {
        static const float SCALES[] = {1.0F, 1.0F, -0.75F, 1.3F, 0x1p-20F, 3.0F, -1.0F, 0.0F};
        p->flags |= SGB_SCALED;
        p->alpha = SCALES[random_between(random, 0, 6)];
        p->beta = SCALES[random_between(random, 0, 7)];
    }
}

void gemm_scatter(Gemm *gemm, bool aligned, uint64_t *random) {
    gemm->aligned_rows = aligned;
    for (int part = 0; part < PARTS; part++) {
        const int step = aligned ? 8 : 1 << random_between(random, 0, 2);
        gemm->padding[part] = step * (int)random_between(random, 0, 2);
        gemm->offset[part] = step * (int)random_between(random, 0, 3);
    }
}

// A part as it takes part in the GEMM, and its fields in the descriptor.
typedef struct {
    const char *name;
    int type;
    int64_t rows, columns;
    bool transposed, filled;
    const uint64_t *address;
    int64_t *ld, *stride;
} Part;

static void lay_out(Case *c, const Gemm *gemm, int index, Part part) {
    const int size = sgb_type_size(part.type);
    const int64_t matrices = gemm->repeats[index] && index != PART_OUT ? 1 : sgb_max(gemm->product.batch, 1);
    const int64_t rows = part.transposed ? part.columns : part.rows,
                  length = part.transposed ? part.rows : part.columns;
    const bool is_column = index == PART_C && gemm->product.c_shape == SGB_ADDEND_COLUMN;
    const int64_t ld =
        is_column ? 1 : sgb_round_up(length, gemm->aligned_rows ? 8 : 1) + gemm->padding[index];
    const int64_t stride = rows * ld + gemm->padding[index];
    const int64_t count = span_bytes(matrices, span_bytes(rows, length, ld, 1), stride, 1);
    char *first = (index == PART_OUT ? case_output : case_input)(c, part.name, part.address, count * size,
                                                                 gemm->offset[index] * size);
    *part.ld = ld;
    *part.stride = matrices > 1 ? stride : 0;
    if (part.filled && gemm->quick)
        fill_quickly(c, first, part.type, count, gemm->seed + (uint64_t)index);
    const bool is_addend = index == PART_OUT || index == PART_C;
    for (int64_t matrix = 0; part.filled && !gemm->quick && !c->hollow && matrix < matrices; matrix++)
        for (int64_t i = 0; i < rows; i++)
            for (int64_t j = 0; j < length; j++)
                store_value(part.type, (uintptr_t)(first + (matrix * stride + i * ld + j) * size),
                            gemm->values, is_addend,
                            gemm->seed + (uint64_t)(matrix * PARTS + (is_addend ? PART_C : index)),
                            (uint64_t)(part.transposed ? j << 32 | i : i << 32 | j));
}

static void narrow(void *descriptor, Window w) {
    SgbProduct *p = descriptor;
    const int64_t a = p->flags & SGB_TRANSPOSE_A ? w.row : w.row * p->lda,
                  b = p->flags & SGB_TRANSPOSE_B ? w.column * p->ldb : w.column;
    const int64_t c = p->c_shape == SGB_ADDEND_ROW      ? w.column
                      : p->c_shape == SGB_ADDEND_COLUMN ? w.row
                                                        : w.row * p->ldc + w.column;
    p->out += (uint64_t)((w.row * p->ldout + w.column) * sgb_type_size(p->out_dtype));
    p->a += (uint64_t)(a * sgb_type_size(p->dtype));
    p->b += (uint64_t)(b * sgb_type_size(p->dtype));
    p->c += p->c ? (uint64_t)(c * sgb_type_size(p->c_dtype)) : 0;
    p->m = w.rows;
    p->n = w.columns;
}

static void bias_gradient_case(Case *c, Gemm gemm) {
    const SgbProduct *p = &gemm.product;
    SgbBiasGradient *g =
        case_start(c, "bias_gradient", &(SgbBiasGradient){.m = p->k, .n = p->n, .dtype = p->dtype});
    int64_t unused = 0;
    gemm.product.batch = 0;
    lay_out(c, &gemm, PART_OUT, (Part){"db", SGB_F32, 1, g->n, false, true, &g->db, &unused, &unused});
    lay_out(c, &gemm, PART_B, (Part){"dy", g->dtype, g->m, g->n, false, true, &g->dy, &g->lddy, &unused});
}

static void product_case(Case *c, const Gemm *gemm) {
    SgbProduct *p = case_start(c, "product", &gemm->product);
    const bool in_place = gemm->addend == ADDEND_IN_PLACE;
    const Part parts[PARTS] = {
        {"out", p->out_dtype, p->m, p->n, false, in_place, &p->out, &p->ldout, &p->out_stride},
        {"a", p->dtype, p->m, p->k, p->flags & SGB_TRANSPOSE_A, true, &p->a, &p->lda, &p->a_stride},
        {"b", p->dtype, p->k, p->n, p->flags & SGB_TRANSPOSE_B, true, &p->b, &p->ldb, &p->b_stride},
        {"c", p->c_dtype, p->c_shape == SGB_ADDEND_ROW ? 1 : p->m, p->c_shape == SGB_ADDEND_COLUMN ? 1 : p->n,
         false, true, &p->c, &p->ldc, &p->c_stride}};
    for (int i = 0; i < (gemm->addend == ADDEND_APART ? PARTS : PART_C); i++)
        lay_out(c, gemm, i, parts[i]);
    if (in_place) {
        c->alias = offsetof(SgbProduct, c);
        c->aliased = offsetof(SgbProduct, out);
        p->c_dtype = p->out_dtype;
        p->c_shape = SGB_ADDEND_MATRIX;
        p->ldc = p->ldout;
        p->c_stride = p->out_stride;
    }
    c->narrow = narrow;
    c->rows = p->m;
    c->columns = p->n;
}

void gemm_case(Case *c, const Gemm *gemm) {
    const SgbProduct *p = &gemm->product;
    if (gemm->bias_gradient)
        bias_gradient_case(c, *gemm);
    else
        product_case(c, gemm);
    case_describe(
        c,
        "%s, tier %d, m %" PRId64 " n %" PRId64 " k %" PRId64 " batch %" PRId64 " segment %" PRId64
        " flags %u, padding %d %d %d, offsets %d %d %d, %s out, addend %d shape %d, values %d, seed %" PRIu64,
        type_name(p->dtype), p->tier, p->m, p->n, p->k, p->batch, p->segment, p->flags,
        gemm->padding[PART_OUT], gemm->padding[PART_A], gemm->padding[PART_B], gemm->offset[PART_OUT],
        gemm->offset[PART_A], gemm->offset[PART_B], type_name(p->out_dtype), gemm->addend, p->c_shape,
        gemm->values, gemm->seed);
}

void layer_case(Case *c, Layer layer, Shape shape) {
    const bool dw = layer.operation == SGB_BACKWARD_DW;
    Gemm gemm = {{.size = sizeof gemm.product}, .addend = dw ? ADDEND_IN_PLACE : ADDEND_NONE, .quick = true};
    SgbProduct *p = &gemm.product;
    must(sgb_layer_product(layer.operation, layer.tier,
                           &(SgbGemm){.m = shape.m, .k = shape.k, .n = shape.n, .dtype = layer.dtype}, p));
    p->flags |= layer.nk ? SGB_TRANSPOSE_B : 0;
    gemm_case(c, &gemm);
    c->buffers[PART_B].rotates = shape.m <= ROTATING_ROWS && !dw;
    c->label = (Label){LAYER_OPERATIONS[layer.operation],
                       layer.dtype,
                       layer.tier,
                       shape.m,
                       shape.k,
                       shape.n,
                       layer.nk,
                       2.0 * (double)p->m * (double)p->n * (double)p->k,
                       (double)(p->m + p->n) * (double)p->k * sgb_type_size(p->dtype) +
                           (double)(p->m * p->n) * sgb_type_size(p->out_dtype) * (1 + dw)};
}
