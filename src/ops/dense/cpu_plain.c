#include "ops/dense/cpu_plain.h"

#include "sgemm_bi/core.h"

// Of the segment that starts at term `first`.
static float plain_chain(const SgbGemmProblem *p, const SgbTensorModel *model, SgbElement at, int64_t first) {
    const bool tensor = p->tier == SGB_TIER_TENSOR;
    const int64_t end = first + sgb_min(p->segment, p->k - first);
    float chain = sgb_chain_start(p, at);
    for (int64_t term = first; term < end;) {
        const int count = tensor ? (int)sgb_min(model->terms, end - term) : 1;
        float a[SGB_LONGEST_TENSOR_BLOCK] = {0}, b[SGB_LONGEST_TENSOR_BLOCK] = {0};
        for (int i = 0; i < count; i++, term++) {
            a[i] = p->a_layout == SGB_ONES ? 1.0F
                                           : sgb_load(p->a.type, sgb_address(&p->a, at.matrix, at.row, term));
            b[i] = sgb_load(p->b.type, sgb_address(&p->b, at.matrix, term, at.column));
        }
        chain = tensor ? sgb_tensor_block(model, sgb_operand_type(p), a, b, count, chain)
                       : fmaf(a[0], b[0], chain);
    }
    return chain;
}

float sgb_start_value(const SgbGemmProblem *p, SgbElement at) {
    return p->c.base && !p->continues
               ? p->beta * sgb_load(p->c.type, sgb_address(&p->c, at.matrix, at.row, at.column))
               : 0.0F;
}

void sgb_plain_element(const SgbGemmProblem *p, const SgbTensorModel *model, SgbElement at) {
    float total = sgb_start_value(p, at);
    for (int64_t first = 0; first < p->k; first += p->segment)
        total = sgb_add_segment(p->alpha, plain_chain(p, model, at, first), total);
    sgb_store(p->out.type, sgb_address(&p->out, at.matrix, at.row, at.column), total);
}
