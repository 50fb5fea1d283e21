#include "cpu/tensor_core.h"

#include "base/sizes.h"

SgbTensorModel sgb_tensor_model(int arithmetic) {
    return arithmetic == SGB_ARITHMETIC_AMPERE ? (SgbTensorModel){8, 24, -132, 23}
                                               : (SgbTensorModel){16, 25, -133, 23};
}

static int exponent_of(float value, int type) {
    return (int)sgb_max(ilogbf(value), sgb_least_exponent(type));
}

static float cut_to_f32(double sum, int kept_bits) {
    if (fabs(sum) >= 0x1p128)
        return sum < 0 ? -INFINITY : INFINITY;
    if (sum == 0)
        return 0.0F;
    const int last_place = (int)sgb_max(ilogb(sum), -126) - kept_bits;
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
    return cut_to_f32(units * unit, model->kept_bits);
}
