#include "ops/dense/cpu_plain.h"

#include "sgemm_bi/core.h"

enum { LONGEST_BLOCK = 16 };

SgbTensorModel sgb_tensor_model(int arithmetic) {
    return arithmetic == SGB_ARITHMETIC_AMPERE ? (SgbTensorModel){8, 24, -132}
                                               : (SgbTensorModel){16, 25, -133};
}

static int exponent_of(float value, int type) {
    return (int)sgb_max(ilogbf(value), sgb_least_exponent(type));
}

static float cut_to_f32(double sum) {
    if (fabs(sum) >= 0x1p128)
        return sum < 0 ? -INFINITY : INFINITY;
    if (sum == 0)
        return 0.0F;
    const int last_place = (int)sgb_max(ilogb(sum), -126) - 23;
    return (float)ldexp(trunc(ldexp(sum, -last_place)), last_place) + 0.0F;
}

// Doubles hold every product, every cut term and their sum exactly.
float sgb_tensor_block(const SgbTensorModel *model, int type, const float *a, const float *b, int count,
                       float c) {
    double uncut = c;
    for (int i = 0; i < count; i++)
        uncut += (double)a[i] * b[i];
    if (!isfinite(uncut))
        return (float)uncut; // IEEE arithmetic has the hardware's rules for NaN and infinities

    int largest = model->least_exponent;
    if (c != 0)
        largest = (int)sgb_max(largest, exponent_of(c, SGB_TYPE_F32));
    for (int i = 0; i < count; i++)
        if (a[i] != 0 && b[i] != 0)
            largest = (int)sgb_max(largest, exponent_of(a[i], type) + exponent_of(b[i], type));

    const double unit = ldexp(1.0, largest - model->fraction_bits);
    double units = trunc(c / unit);
    for (int i = 0; i < count; i++)
        units += trunc((double)a[i] * b[i] / unit);
    return cut_to_f32(units * unit);
}

float sgb_plain_chain(const SgbGemmProblem *p, const SgbTensorModel *model, SgbElement at, int64_t first) {
    const bool tensor = p->tier == SGB_TIER_TENSOR;
    const int64_t end = first + sgb_min(p->segment, p->k - first);
    float chain = 0.0F;
    for (int64_t term = first; term < end;) {
        const int count = tensor ? (int)sgb_min(model->terms, end - term) : 1;
        float a[LONGEST_BLOCK] = {0}, b[LONGEST_BLOCK] = {0};
        for (int i = 0; i < count; i++, term++) {
            a[i] = p->a_layout == SGB_ONES ? 1.0F
                                           : sgb_load(p->a.type, sgb_address(&p->a, at.matrix, at.row, term));
            b[i] = sgb_load(p->b.type, sgb_address(&p->b, at.matrix, term, at.column));
        }
        chain = tensor ? sgb_tensor_block(model, p->b.type, a, b, count, chain) : fmaf(a[0], b[0], chain);
    }
    return chain;
}

float sgb_start_value(const SgbGemmProblem *p, SgbElement at) {
    return p->c.base ? p->beta * sgb_load(p->c.type, sgb_address(&p->c, at.matrix, at.row, at.column)) : 0.0F;
}

void sgb_plain_element(const SgbGemmProblem *p, const SgbTensorModel *model, SgbElement at) {
    float total = sgb_start_value(p, at);
    for (int64_t first = 0; first < p->k; first += p->segment)
        total = sgb_add_segment(p->alpha, sgb_plain_chain(p, model, at, first), total);
    sgb_store(p->out.type, sgb_address(&p->out, at.matrix, at.row, at.column), total);
}
