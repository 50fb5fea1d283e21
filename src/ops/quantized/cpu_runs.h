// A quantiser's steps on a run of values, in loops that the compiler can vectorise.
#ifndef SGB_OPS_QUANTIZED_CPU_RUNS_H
#define SGB_OPS_QUANTIZED_CPU_RUNS_H

#include "cpu/runs.h"
#include "quantized/codes.h"

// As sgb_absmax(). Magnitudes are ordered as their bits are.
static inline float sgb_largest_of_run(const float *values, int count, float so_far) {
    int32_t largest = (int32_t)sgb_to_bits(so_far);
    for (int i = 0; i < count; i++) {
        const int32_t bits = (int32_t)(sgb_to_bits(values[i]) & INT32_MAX),
                      size = bits & -(bits <= 0x7F800000);
        largest = size > largest ? size : largest;
    }
    return sgb_from_bits((uint32_t)largest);
}

// It spoils the values.
static inline void sgb_encode_run(int code, float *restrict values, int count, float scale,
                                  unsigned char *restrict codes) {
    const float reciprocal = 1.0F / scale;
    if (sgb_must_divide(reciprocal))
        for (int i = 0; i < count; i++)
            values[i] /= scale;
    else
        for (int i = 0; i < count; i++)
            values[i] *= reciprocal;
    if (code == SGB_CODE_E4M3)
        for (int i = 0; i < count; i++)
            codes[i] = (unsigned char)sgb_encode_e4m3(values[i]);
    else
        for (int i = 0; i < count; i += 2)
            codes[i / 2] = (unsigned char)(sgb_encode_e2m1(values[i]) | sgb_encode_e2m1(values[i + 1]) << 4);
}

#endif
