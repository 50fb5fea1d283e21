// Loads and stores for the ops that compute in f64. The host and the device both compile this file.
#ifndef SGB_KERNELS_COMMON_DOUBLES_H
#define SGB_KERNELS_COMMON_DOUBLES_H

#include "common/elementary.h"

// The values of SGB_F64 and SGB_U8.
enum { SGB_TYPE_F64 = 3, SGB_TYPE_U8 = 8 };

SGB_INLINE int sgb_wide_size(int type) {
    return type == SGB_TYPE_F64 ? 8 : type == SGB_TYPE_U8 ? 1 : sgb_type_size(type);
}

SGB_INLINE double sgb_load_wide(int type, uint64_t base, int64_t index) {
    if (type == SGB_TYPE_F64)
        return ((const double *)sgb_pointer(base))[index];
    if (type == SGB_TYPE_U8)
        return ((const unsigned char *)sgb_pointer(base))[index];
    return (double)sgb_load(type, base + (uint64_t)(index * sgb_type_size(type)));
}

// All NaNs become one. A 16-bit number is rounded to f32 first, and a byte is rounded half up and saturates.
SGB_INLINE void sgb_store_wide(int type, uint64_t base, int64_t index, double value) {
    SgbDouble number = {value};
    number.bits = value != value ? 0x7FFFFFFFFFFFFFFFULL : number.bits;
    if (type == SGB_TYPE_F64)
        ((double *)sgb_pointer(base))[index] = number.value;
    else if (type == SGB_TYPE_U8)
        ((unsigned char *)sgb_pointer(base))[index] =
            (unsigned char)(int)(value > 0.0 ? (value < 255.0 ? value + 0.5 : 255.0) : 0.0);
    else
        sgb_store(type, base + (uint64_t)(index * sgb_type_size(type)),
                  value != value ? SGB_NAN : (float)value);
}

#endif
