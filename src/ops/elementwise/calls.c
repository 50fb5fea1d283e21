// The entry point of the element-wise functions, and its checks.
#include "sgemm_bi/elementwise.h"

#include "ops/elementwise/elementwise.h"

#define SAME_NUMBER(NAME, operands, value) &&SGB_F_##NAME == SGB_FUNCTION_##NAME
_Static_assert(SGB_MAX_RANK == SGB_MOST_DIMENSIONS && SGB_BOOL == SGB_TYPE_BOOL SGB_FUNCTIONS(SAME_NUMBER),
               "kernels and callers have the same numbers");

#define DESCRIBE(NAME, operands, value) {#NAME, operands},
const SgbFunction sgb_functions[] = {SGB_FUNCTIONS(DESCRIBE)};

static const char *const NAMES[SGB_MOST_TENSORS] = {"out", "a", "b", "c"};

static int element_bytes(const SgbOperand *operand) {
    return operand->dtype == SGB_BOOL ? 1 : sgb_type_size(operand->dtype);
}

// Lists the dimensions with several elements, from the output's innermost. Gives how many.
static int sort_dimensions(const SgbElementwise *e, int *order) {
    int count = 0;
    for (int i = 0; i < e->rank; i++) {
        if (e->sizes[i] == 1)
            continue;
        int place = count++;
        for (; place > 0 && e->out.strides[order[place - 1]] > e->out.strides[i]; place--)
            order[place] = order[place - 1];
        order[place] = i;
    }
    return count;
}

static int32_t list_operand(const SgbElementwise *e, const SgbOperand *operand, int index, const int *order,
                            int rank, SgbOutline *outline) {
    int64_t span = 1;
    bool in_place = index && operand->base == e->out.base && operand->dtype == e->out.dtype;
    for (const int *i = order; i < order + rank; i++) {
        const int64_t stride = operand->strides[*i];
        if (stride < (index ? 0 : span))
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s.strides[%d] is %" PRId64 ", which %s", NAMES[index], *i,
                            stride, stride < 0 ? "is negative" : "may make its elements overlap");
        span = sgb_plus(span, sgb_times(e->sizes[*i] - 1, stride));
        in_place = in_place && stride == e->out.strides[*i];
    }
    const SgbRegion region =
        sgb_matrix_region(NAMES[index], operand->base, element_bytes(operand), 1, span, span);
    return in_place ? SGB_OK : (index ? sgb_reads : sgb_writes)(outline, region);
}

// Merges dimensions that are one in every tensor.
static void add_dimension(SgbElementwiseArgs *args, const SgbOperand *const *tensors, int from,
                          int64_t size) {
    const int last = args->rank - 1;
    bool merges = last >= 0;
    for (int i = 0; i < SGB_MOST_TENSORS; i++) {
        int64_t *strides = args->tensors[i].strides;
        strides[last + 1] = args->tensors[i].base ? tensors[i]->strides[from] * element_bytes(tensors[i]) : 0;
        merges = merges && strides[last + 1] == strides[last] * args->sizes[last];
    }
    if (merges)
        args->sizes[last] *= size;
    else
        args->sizes[args->rank++] = size;
}

static int32_t check(const void *descriptor, void *problem, SgbOutline *outline) {
    const SgbElementwise *e = descriptor;
    const SgbOperand *const tensors[] = {&e->out, &e->a, &e->b, &e->c};
    SgbElementwiseArgs *args = problem;
    SGB_TRY(sgb_check_choice("function", e->function, 0, SGB_FUNCTION_COUNT - 1, "an SGB_FUNCTION_"));
    SGB_TRY(sgb_check_choice("rank", e->rank, 0, SGB_MAX_RANK, "0 to 8"));
    SGB_TRY(sgb_check_reserved(e->reserved));
    const int operands = sgb_functions[e->function].operands;
    bool empty = false;
    for (int i = 0; i < e->rank; i++) {
        SGB_TRY(sgb_check_not_negative("a size", e->sizes[i]));
        empty = empty || e->sizes[i] == 0;
    }
    int order[SGB_MAX_RANK] = {0};
    const int rank = sort_dimensions(e, order);
    outline->guarantee = sgb_fixed_order(SGB_TIER_SCALAR, SGB_F32);
    *args = (SgbElementwiseArgs){.sizes = {1}, .function = e->function, .p = e->p, .q = e->q, .r = e->r};
    for (int i = 0; i < SGB_MOST_TENSORS; i++) {
        const SgbOperand *t = tensors[i];
        if (i > operands && t->base)
            return sgb_fail(SGB_ERR_INVALID_ARG, "%s is given, but SGB_FUNCTION_%s does not take it",
                            NAMES[i], sgb_functions[e->function].name);
        if (i == 0 || t->dtype != SGB_BOOL)
            SGB_TRY(sgb_check_dtype(i ? "an operand's dtype" : "out.dtype", t->dtype));
        if (!empty && (i == 0 || t->base))
            SGB_TRY(list_operand(e, t, i, order, rank, outline));
        args->tensors[i] = (SgbStrided){t->base, {0}, t->dtype, t->value};
    }
    for (int i = 0; i < rank && !empty; i++)
        add_dimension(args, tensors, order[i], e->sizes[order[i]]);
    return SGB_OK;
}

SGB_DESCRIPTOR(SgbElementwise, force, offsetof(SgbElementwise, force), .out.base = 1, .a.base = 1,
               .b.base = 1, .c.base = 1);
SGB_OPERATION(elementwise, SgbElementwise, SgbElementwiseArgs, SGB_FAMILY_ELEMENTWISE, check,
              sgb_cpu_elementwise, sgb_choose_elementwise, sgb_emit_elementwise);

const SgbOp sgb_elementwise_op = {"elementwise", SGB_FAMILY_ELEMENTWISE, &sgb_elementwise_kernels,
                                  (const SgbOperation *const[]){&elementwise_operation, NULL}};
