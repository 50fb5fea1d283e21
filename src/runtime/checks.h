// Checks of single fields, which every operation makes.
#ifndef SGB_RUNTIME_CHECKS_H
#define SGB_RUNTIME_CHECKS_H

#include <stdint.h>

// SGB_F32, SGB_BF16 or SGB_F16.
int32_t sgb_check_dtype(const char *name, int32_t dtype);

// Those, or SGB_F64.
int32_t sgb_check_wide_dtype(const char *name, int32_t dtype);

int32_t sgb_check_not_negative(const char *name, int64_t value);

int32_t sgb_check_range(const char *name, int64_t value, int64_t least, int64_t most);

// The tier must be known, and must take `dtype`.
int32_t sgb_check_tier(int32_t tier, int32_t dtype);

// 0 or a multiple of 64.
int32_t sgb_check_segment(int64_t segment);

// 0 or SGB_CONTRACT.
int32_t sgb_check_contract(int32_t contract);

int32_t sgb_check_reserved(int32_t reserved);

// `names` spells out the values from `first` to `last`, for the message.
int32_t sgb_check_choice(const char *name, int32_t value, int32_t first, int32_t last, const char *names);

// Fails if a leading dimension is set and below `length`. One that is 0 becomes `length`.
int32_t sgb_check_pitch(const char *name, int64_t *pitch, int64_t length);

#endif
