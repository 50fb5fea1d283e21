// The dense entry points. Each turns its descriptor into one kind of request.
#include "ops/dense/check.h"
#include "ops/dense/cpu.h"
#include "ops/dense/plan.h"
#include "runtime/plan.h"

// All but the check is the same for each.
#define GEMM(check)                                                                                          \
    SGB_FAMILY_DENSE, check, sgb_cpu_gemm, sgb_dense_choose, sgb_dense_emit, .cpu_kernel = "gemm_cpu"

static int32_t check_product(const void *given, void *problem, SgbOutline *outline) {
    return sgb_dense_check(&(SgbDenseRequest){*(const SgbProduct *)given, false, "out", "a", "b", "c", "ldb"},
                           problem, outline);
}

SGB_DESCRIPTOR(SgbProduct, force, offsetof(SgbProduct, force), .out = 1, .a = 1, .b = 1, .c = 1);
SGB_OPERATION(product, SgbProduct, SgbGemmProblem, GEMM(check_product));

// The layer's sizes are checked under their own names, before they change places.
static int32_t check_layer(int64_t m, int64_t k, int64_t n, int32_t reserved) {
    if (reserved)
        return sgb_fail(SGB_ERR_INVALID_ARG, "reserved is %" PRId32 ", and must be 0", reserved);
    SGB_TRY(sgb_check_not_negative("m", m));
    SGB_TRY(sgb_check_not_negative("k", k));
    return sgb_check_not_negative("n", n);
}

static int32_t read_layer(int32_t operation, int32_t tier, const SgbGemm *gemm, SgbDenseRequest *request) {
    SGB_REQUIRE(gemm);
    SGB_TRY(check_layer(gemm->m, gemm->k, gemm->n, gemm->reserved));
    const SgbGemm g = *gemm;
    switch (operation) {
    case SGB_FORWARD:
        *request = (SgbDenseRequest){{.a = g.a,
                                      .b = g.b,
                                      .c = g.bias,
                                      .m = g.m,
                                      .n = g.n,
                                      .k = g.k,
                                      .out_dtype = g.dtype,
                                      .c_shape = SGB_ADDEND_ROW},
                                     .out = "out (Y)",
                                     .a = "a (X)",
                                     .b = "b (W)",
                                     .c = "bias"};
        break;
    case SGB_BACKWARD_DW:
        *request = (SgbDenseRequest){{.a = g.b,
                                      .b = g.a,
                                      .c = g.out,
                                      .m = g.k,
                                      .n = g.n,
                                      .k = g.m,
                                      .segment = SGB_GRADIENT_SEGMENT,
                                      .flags = SGB_TRANSPOSE_A},
                                     .out = "out (dW)",
                                     .a = "b (X)",
                                     .b = "a (dY)",
                                     .c = "out (dW)"};
        break;
    case SGB_BACKWARD_DX:
        *request = (SgbDenseRequest){{.a = g.a,
                                      .b = g.b,
                                      .m = g.m,
                                      .n = g.k,
                                      .k = g.n,
                                      .out_dtype = g.dtype,
                                      .flags = SGB_TRANSPOSE_B},
                                     .out = "out (dX)",
                                     .a = "a (dY)",
                                     .b = "b (W)"};
        break;
    default:
        return sgb_fail(SGB_ERR_INVALID_ARG,
                        "operation is %" PRId32
                        ", not SGB_FORWARD (0), SGB_BACKWARD_DW (1) or SGB_BACKWARD_DX (2)",
                        operation);
    }
    request->product.out = g.out;
    request->product.dtype = g.dtype;
    request->product.tier = tier;
    return SGB_OK;
}

int32_t sgb_layer_product(int32_t operation, int32_t tier, const SgbGemm *gemm, SgbProduct *product) {
    SgbDenseRequest request;
    SGB_TRY(read_layer(operation, tier, gemm, &request));
    return sgb_write_struct(product, &request.product, sizeof *product, SGB_SIZE_THROUGH(SgbProduct, force),
                            "SgbProduct");
}

// The six calls are an operation of their own, so that errors name a layer's matrices.
typedef struct {
    uint64_t size;
    SgbGemm gemm;
    int32_t operation, tier;
} Layer;

static int32_t check_layer_call(const void *given, void *problem, SgbOutline *outline) {
    const Layer *layer = given;
    SgbDenseRequest request;
    SGB_TRY(read_layer(layer->operation, layer->tier, &layer->gemm, &request));
    return sgb_dense_check(&request, problem, outline);
}

SGB_DESCRIPTOR(Layer, tier, 0, .gemm.out = 1, .gemm.a = 1, .gemm.b = 1, .gemm.bias = 1);
static const SgbOperation LAYER = {"layer", &Layer_descriptor, sizeof(SgbGemmProblem),
                                   GEMM(check_layer_call)};

static int32_t run_layer(const SgbEngine *engine, int32_t operation, int32_t tier, const SgbGemm *gemm) {
    SGB_REQUIRE(gemm);
    return sgb_operation_run(&LAYER, engine, &(Layer){sizeof(Layer), *gemm, operation, tier}, NULL);
}

int32_t sgb_forward(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_FORWARD, SGB_TIER_SCALAR, gemm);
}

int32_t sgb_backward_dw(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_BACKWARD_DW, SGB_TIER_SCALAR, gemm);
}

int32_t sgb_backward_dx(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_BACKWARD_DX, SGB_TIER_SCALAR, gemm);
}

int32_t sgb_forward_tc(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_FORWARD, SGB_TIER_TENSOR, gemm);
}

int32_t sgb_backward_dw_tc(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_BACKWARD_DW, SGB_TIER_TENSOR, gemm);
}

int32_t sgb_backward_dx_tc(const SgbEngine *engine, const SgbGemm *gemm) {
    return run_layer(engine, SGB_BACKWARD_DX, SGB_TIER_TENSOR, gemm);
}

static int32_t check_gradient(const void *given, void *problem, SgbOutline *outline) {
    const SgbBiasGradient *g = given;
    SGB_TRY(check_layer(g->m, 0, g->n, g->reserved));
    const SgbDenseRequest request = {{.out = g->db,
                                      .b = g->dy,
                                      .c = g->db,
                                      .m = 1,
                                      .n = g->n,
                                      .k = g->m,
                                      .ldb = g->lddy,
                                      .segment = SGB_GRADIENT_SEGMENT,
                                      .dtype = g->dtype},
                                     .ones = true,
                                     .out = "db",
                                     .b = "dY",
                                     .c = "db",
                                     .ldb = "lddy"};
    return sgb_dense_check(&request, problem, outline);
}

SGB_DESCRIPTOR(SgbBiasGradient, force, offsetof(SgbBiasGradient, force), .db = 1, .dy = 1);
SGB_OPERATION(bias_gradient, SgbBiasGradient, SgbGemmProblem, GEMM(check_gradient));

int32_t sgb_backward_db(const SgbEngine *engine, const SgbGemm *gemm) {
    SGB_REQUIRE(gemm);
    const SgbBiasGradient gradient = {.size = sizeof gradient,
                                      .db = gemm->out,
                                      .dy = gemm->a,
                                      .m = gemm->m,
                                      .n = gemm->n,
                                      .dtype = gemm->dtype,
                                      .reserved = gemm->reserved};
    return sgb_bias_gradient(engine, &gradient, NULL);
}

int32_t sgb_presize_upcast_scratch(const SgbEngine *engine, int64_t a_elems, int64_t b_elems,
                                   int64_t c_elems) {
    SGB_REQUIRE(engine);
    SGB_TRY(sgb_check_not_negative("a_elems", a_elems));
    SGB_TRY(sgb_check_not_negative("b_elems", b_elems));
    return sgb_check_not_negative("c_elems", c_elems);
}

int32_t sgb_dense_plan_run(const SgbPlan *plan, const SgbDenseAddresses *addresses, const SgbLaunch *launch) {
    SGB_REQUIRE(plan);
    SGB_REQUIRE(addresses);
    if (plan->operation->family != SGB_FAMILY_DENSE)
        return sgb_fail(SGB_ERR_INVALID_ARG, "the plan is of family 0x%x, not SGB_FAMILY_DENSE",
                        plan->operation->family);
    if (plan->operation == &bias_gradient_operation) {
        SgbBiasGradient gradient;
        memcpy(&gradient, plan->descriptor, sizeof gradient);
        gradient.size = sizeof gradient;
        gradient.db = addresses->out;
        gradient.dy = addresses->b;
        return sgb_plan_run_on(plan, &gradient, launch);
    }
    SgbProduct product;
    memcpy(&product, plan->descriptor, sizeof product);
    if (!addresses->c != !product.c)
        return sgb_fail(SGB_ERR_INVALID_ARG, "c is 0x%" PRIx64 ", but the plan was made %s an addend",
                        addresses->c, addresses->c ? "without" : "with");
    product.size = sizeof product;
    product.out = addresses->out;
    product.a = addresses->a;
    product.b = addresses->b;
    product.c = addresses->c;
    return sgb_plan_run_on(plan, &product, launch);
}

const SgbOp sgb_dense_op = {"dense", SGB_FAMILY_DENSE, &sgb_dense_kernels,
                            (const SgbOperation *const[]){&product_operation, &bias_gradient_operation, NULL},
                            .obeys_engine = true};
